"""Tests of a training step: its gradients, its precision, its augmentation and its optimizer."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gsvln.navigator.config import PRESETS, NavigatorConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.mirroring import can_mirror, mirror_word
from gsvln.navigator.evaluation.inference import predict_trajectories
from gsvln.navigator.model.text import InstructionTokenizer
from gsvln.navigator.runs.directory import RunDirectory
from gsvln.navigator.speaker.trainer import SPECIAL_TOKENS, SpeakerTrainer
from gsvln.navigator.training.distributed import DistributedContext
from gsvln.navigator.training.job import TrainingJob
from gsvln.navigator.training.muon import Muon
from gsvln.navigator.training.objectives import TrainingBatch
from gsvln.shared.devices import FLOAT32_ENV_VAR
from tests.helpers.fakes import DtypeRecorder
from tests.helpers.policies import EXAMPLE_POLICY, find_text_directory

SMALL_PRESET = PRESETS["small"]
NOISELESS_MODEL = replace(
    SMALL_PRESET.model, width=32, components=16, feature_noise=0, geometry_noise=0, dropout=0, feature_dropout=0
)
# With beta = 1 the expert makes every move, so a batch determines its gradients. Teacher forcing still has less weight.
TRAIN_CONFIG = replace(
    SMALL_PRESET.train, expert_share=1, teacher_weight=0.2, word_dropout=0.3, pretrain_batch=8, finetune_batch=4
)
BUILTIN_CONFIG = NavigatorConfig(NOISELESS_MODEL, TRAIN_CONFIG)
CUSTOM_LOSSES = ("tests.helpers.lab_plugins:DistanceLoss", "tests.helpers.lab_plugins:compute_entropy_loss")
CUSTOM_CONFIG = NavigatorConfig(
    replace(NOISELESS_MODEL, policy=EXAMPLE_POLICY), replace(TRAIN_CONFIG, losses=CUSTOM_LOSSES)
)


@pytest.fixture
def make_trainer(houses, noise_maps, tmp_path, monkeypatch):
    monkeypatch.setenv(FLOAT32_ENV_VAR, "1")

    def build_trainer(config=BUILTIN_CONFIG):
        job = TrainingJob(houses, noise_maps, "reverie", RunDirectory(tmp_path / "run"), config)
        return job.build_trainer(job.find_text_weights())

    return build_trainer


def compute_global_gradient(trainer, batch, micro_batch_size, world_size):
    trainer.config = replace(trainer.config, train=replace(trainer.config.train, cpu_pass=micro_batch_size))
    gradient = 0
    for rank in range(world_size):
        trainer.distributed = DistributedContext(rank, world_size)
        trainer.accumulate_gradients(batch)
        parameters = trainer.modules.parameters()
        gradient += torch.cat([parameter.grad.flatten() for parameter in parameters if parameter.grad is not None])
    return gradient


@pytest.mark.parametrize("config", [BUILTIN_CONFIG, CUSTOM_CONFIG], ids=["builtin", "custom"])
@pytest.mark.parametrize("pretraining", [True, False])
def test_gradients_do_not_depend_on_the_partition_of_the_batch(make_trainer, config, pretraining):
    trainer = make_trainer(config)
    trainer.state.pretraining = pretraining
    episodes = trainer.train_sampler.sample_batch(0, 10)
    batch = TrainingBatch.from_episodes(episodes, trainer.navigator.tokenizer, TRAIN_CONFIG, np.random.default_rng(0))
    expected_gradient = compute_global_gradient(trainer, batch, micro_batch_size=10, world_size=1)
    for micro_batch_size, world_size in ((1, 1), (3, 1), (10, 3)):
        gradient = compute_global_gradient(trainer, batch, micro_batch_size, world_size)
        assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


@pytest.mark.parametrize("config", [BUILTIN_CONFIG, CUSTOM_CONFIG], ids=["builtin", "custom"])
@pytest.mark.parametrize("forces_float32", [True, False])
def test_training_uses_bfloat16_unless_float32_is_forced(
    make_trainer, bfloat16_cpu, monkeypatch, config, forces_float32
):
    trainer = make_trainer(config)
    if forces_float32:
        monkeypatch.setenv(FLOAT32_ENV_VAR, "1")
    else:
        monkeypatch.delenv(FLOAT32_ENV_VAR, raising=False)
    for pretraining in (True, False):
        trainer.state.pretraining = pretraining
        with DtypeRecorder() as recorder:
            trainer.train_step()
        assert torch.float32 in recorder.dtypes
        assert (torch.bfloat16 in recorder.dtypes) != forces_float32
    with DtypeRecorder() as recorder:
        list(predict_trajectories(trainer.navigator, trainer.validation_episodes[:4]))
    assert torch.bfloat16 not in recorder.dtypes


def test_the_paper_preset_trains_all_its_modules_in_both_phases(make_trainer, tmp_path):
    """Only the widths and the batch sizes are reduced. The text encoder is a random BERT with the paper's 12 layers."""
    text_directory = tmp_path / "bert"
    bert_config = transformers.BertConfig(hidden_size=24, intermediate_size=24)
    transformers.BertModel(bert_config).save_pretrained(text_directory)
    shutil.copyfile(find_text_directory() / "tokenizer.json", text_directory / "tokenizer.json")
    preset = PRESETS["paper"]
    model_config = replace(preset.model, text_model=str(text_directory), width=48)
    train_config = replace(preset.train, pretrain_batch=4, finetune_batch=2)
    trainer = make_trainer(replace(preset, model=model_config, train=train_config))
    policy = trainer.navigator.policy
    assert len(policy.text.bert.encoder.layer) == 9
    assert list(policy.levels) == ["scene", "view", "instance"]

    for pretraining, loss_names in ((True, {"action", "grounding", "mlm"}), (False, {"action", "grounding"})):
        trainer.state.pretraining = pretraining
        previous_weights = {name: parameter.clone() for name, parameter in policy.named_parameters()}
        losses = trainer.train_step()
        assert set(losses) == loss_names
        assert np.isfinite(list(losses.values())).all()
        updated_modules = {
            name.partition(".")[0]
            for name, parameter in policy.named_parameters()
            if not parameter.equal(previous_weights[name])
        }
        assert updated_modules == {name.partition(".")[0] for name in previous_weights}


@pytest.mark.parametrize(
    "instruction",
    [
        "Turn left and stop right next to the sofa.",
        "Wait right there.",
        "Right after the stairs, turn left.",
        "Walk right past the bed.",
        "Go back to the room you just left.",
        "Go clockwise around the table.",
        "Take the door at two o'clock.",
        "Make two rights.",
        "Take aright at the door.",
        "Turnleft and stop.",
        "The rightside door.",
    ],
)
def test_an_instruction_that_a_swap_could_corrupt_is_not_flipped(instruction):
    assert not can_mirror(instruction)


@pytest.mark.parametrize(
    "instruction",
    [
        "Turn right after the stairs.",
        "Go right, then left.",
        "The door on your right next to it.",
        "The leftmost lamp.",
        "Turn left into the bright room with the upright piano.",
    ],
)
def test_an_instruction_with_unambiguous_sides_is_flipped(instruction):
    assert can_mirror(instruction)


def test_a_batch_swaps_words_only_in_flipped_episodes():
    tokenizer = InstructionTokenizer(find_text_directory())
    texts = ["turn right at the leftmost door", "turn left and stop right next to it"]
    episodes = [Episode("0", "scan", text, (0, 1), 0.0) for text in texts]
    config = replace(TRAIN_CONFIG, mirror_share=1)
    batch = TrainingBatch.from_episodes(episodes, tokenizer, config, np.random.default_rng(0))
    assert batch.mirrored.tolist() == [True, False]
    assert tokenizer.tokenizer.decode_batch(batch.ids.tolist()) == ["turn left at the rightmost door", texts[1]]


def test_the_speaker_and_the_navigator_swap_the_same_words():
    text = "go leftward past the leftmost bright lamp and turn right to the righthand door on the leftside"
    expected = "go rightward past the rightmost bright lamp and turn left to the lefthand door on the rightside"
    assert can_mirror(text)
    assert " ".join(map(mirror_word, text.split())) == expected

    tokenizer = InstructionTokenizer(find_text_directory())
    flipped_ids = tokenizer.mirrored_ids[tokenizer.encode_text(text, "text")]
    assert tokenizer.tokenizer.decode(flipped_ids.tolist()) == expected

    speaker_trainer = SpeakerTrainer(
        None, [*sorted({*text.split(), *expected.split()}), *SPECIAL_TOKENS], None, None, None
    )
    word_indices = speaker_trainer.encode_instruction(text, mirrored=True)[1:-1]
    assert [speaker_trainer.vocabulary[index] for index in word_indices] == expected.split()


@given(st.integers(0, 1000), st.sampled_from([(64, 128), (64, 64), (96, 40)]), st.sampled_from([None, 32]))
def test_muon_matches_pytorch_on_every_block(seed, shape, block_rows):
    initial_weights, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(seed)) / 50
    row_count = block_rows or shape[0]
    matrix = torch.nn.Parameter(initial_weights.clone())
    reference_blocks = [torch.nn.Parameter(block.clone()) for block in initial_weights.split(row_count)]
    optimizer = Muon([{"params": [matrix], "lr": 0.1}], 0.3, block_rows)
    reference_optimizer = torch.optim.Muon(reference_blocks, 0.1, 0.3, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        matrix.grad = gradient.clone()
        for block, block_gradient in zip(reference_blocks, gradient.split(row_count), strict=True):
            block.grad = block_gradient.clone()
        optimizer.step()
        reference_optimizer.step()
    assert (matrix - torch.cat(reference_blocks)).norm() < 0.05 * matrix.norm()  # PyTorch rounds to bfloat16.
