"""The speaker: a sequence-to-sequence model from a path to its instruction.

    A stage is a viewpoint or the move that follows it.

    2D views + surroundings + turn                      previous words
    [path stage width]                                  [path word]
      │                                                   │
    biLSTM ───────────────────> attention <───────────  LSTM
                                  │                       │
    landmark evidence ──────────> attention <──────────  LSTM
    [path stage zone vocabulary]  │                       │
                                  └─────────> + <─────────┘ logits [path word vocabulary]

The evidence is the zero-shot similarity of every word to what is visible. Adding it to the logits acts as a copy
mechanism, so the speaker can name a landmark by a word that few training instructions contain.
"""

from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from gsvln.navigator.config import SURROUNDINGS, ModelConfig
from gsvln.navigator.environment.actions import STOP
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.model.attention import KeyValueCache, compute_padding_bias
from gsvln.navigator.model.embeddings import POSITION_DIM, build_geometry_embedding, encode_positions, feature_embedding
from gsvln.navigator.model.landmarks import LandmarkDetector
from gsvln.navigator.model.levels import PanoramaEmbedding, list_required_records
from gsvln.navigator.model.packing import StepIndex
from gsvln.navigator.model.pca import RecordPcas
from gsvln.navigator.model.surroundings import SurroundingsEmbedding
from gsvln.navigator.model.text import run_bidirectional_lstm
from gsvln.navigator.model.word_index import WordMatcher
from gsvln.navigator.model.zones import compute_instance_zones
from gsvln.navigator.speaker.paths import PathBatch
from gsvln.shared.records import Objects

OUTPUT_GAIN = 2.0  # Scales the modules whose outputs are small at initialization.
TARGET_EVIDENCE_GAIN = 4

LstmState = Float[Tensor, "path 2 width"]  # the hidden state and the cell state
DecoderState = tuple[LstmState | None, LstmState | None]  # one for each LSTM of the decoder
INITIAL_DECODER_STATE: DecoderState = (None, None)


@dataclass(frozen=True)
class EncodedPaths:
    """The encoder's output, which the decoder attends to."""

    stages: KeyValueCache
    evidence: Float[Tensor, "path stage*zone vocabulary"]


class Speaker(nn.Module):
    """An LSTM encoder-decoder with attention, which predicts the words of an instruction from a path.

    Args:
        config: The width, dropout and feature settings.
        task: The task. On REVERIE the encoder also sees the target object.
        vocabulary_size: The number of output words and special tokens.
        feature_dim: The dimension of the stored CLIP features.
    """

    def __init__(self, config: ModelConfig, task: Task, vocabulary_size: int, feature_dim: int) -> None:
        super().__init__()
        width = config.width
        self.config = config
        self.vocabulary_size = vocabulary_size
        self.record_types = list_required_records([SURROUNDINGS], task)

        self.pca = RecordPcas(self.record_types, feature_dim, config.components)
        self.view_embedding = PanoramaEmbedding(config)
        self.surroundings_embedding = SurroundingsEmbedding(config)
        self.landmark_detector = LandmarkDetector(config, instances=True)
        if task.has_objects:
            self.target_embedding = feature_embedding(config)
            self.target_matcher = WordMatcher(config.components, Objects, "features")
        self.panorama_projection = nn.Linear(width, width)
        self.turn_embedding = nn.Sequential(
            build_geometry_embedding(POSITION_DIM + 1, config), nn.GELU(), nn.Linear(width, width)
        )
        self.stage_norm = nn.LayerNorm(width)
        self.forward_lstm = nn.LSTM(width, width // 2, batch_first=True)
        self.backward_lstm = nn.LSTM(width, width // 2, batch_first=True)
        self.key_value_projection = nn.Linear(2 * width, 2 * width)

        self.word_embedding = nn.Embedding(vocabulary_size, width)
        self.dropout = nn.Dropout(config.dropout)
        self.lower_lstm = nn.LSTM(width, width, batch_first=True)
        self.upper_lstm = nn.LSTM(2 * width, width, batch_first=True)
        self.lower_query = nn.Linear(width, width)
        self.upper_query = nn.Linear(width, width)
        self.output_mlp = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.LayerNorm(width), self.dropout)
        self.word_head = nn.Linear(width, vocabulary_size)
        zone_count = self.landmark_detector.zone_count + task.has_objects  # The target object is one more zone.
        self.zone_head = nn.Linear(width, config.heads * zone_count)
        self.evidence_scale = nn.Parameter(torch.ones(vocabulary_size))

    def encode_paths(self, paths: PathBatch) -> EncodedPaths:
        """Embed every stage of `paths`, and compute its evidence for every word of the vocabulary."""
        obs = paths.obs
        packing = obs.options  # Every row has two tokens: STOP, which represents the viewpoint, and the move.
        step_index = packing.step_index
        zones = compute_instance_zones(obs)
        word_indices = torch.arange(self.vocabulary_size, device=packing.rows.device)[None]

        views, heading_features = self.view_embedding(obs)
        visual = views + self.surroundings_embedding(obs, zones)  # [token width]
        visual = visual + packing.each(self.panorama_projection(heading_features.mean(1)))
        evidence = self.landmark_detector(obs, word_indices, zones).mT  # [token zone vocabulary]
        if paths.is_target is not None:  # The target is visible to every stage of its path.
            is_target = paths.is_target[:, None].float()  # [row 1 object]
            target_features = step_index.to_grid(is_target @ obs.features[Objects].features.float()).sum(0)[:, 0]
            target_evidence = step_index.to_grid(is_target @ self.target_matcher(obs, word_indices)).sum(0)
            visual = visual + self.target_embedding(target_features).index_select(0, packing.episodes)
            target_evidence = TARGET_EVIDENCE_GAIN * target_evidence.index_select(0, packing.episodes)
            evidence = torch.cat([evidence, target_evidence], 1)

        positions = encode_positions(obs.action_offsets_m, packing.each(obs.orientation))
        turns = self.turn_embedding(torch.column_stack([positions, packing.columns == STOP]))
        embeddings = self.stage_norm(visual + OUTPUT_GAIN * turns)
        embeddings = _group_by_path(packing.to_rows(embeddings.float()), step_index)  # [path stage width]
        valid = _group_by_path(packing.valid, step_index)
        contextual = run_bidirectional_lstm(self.forward_lstm, self.backward_lstm, embeddings, valid)
        encoded = torch.cat([embeddings, 2 * OUTPUT_GAIN * contextual], -1)  # [path stage 2*width]
        keys, values = self.key_value_projection(self.dropout(encoded)).chunk(2, -1)
        stages = KeyValueCache.from_projections(keys, values, compute_padding_bias(valid), self.config.heads)
        evidence = _group_by_path(packing.to_rows(evidence.to(keys.dtype)), step_index)  # [path stage zone vocabulary]
        return EncodedPaths(stages, evidence.flatten(1, 2))

    def forward(
        self, paths: EncodedPaths, previous_ids: Int[Tensor, "path word"], state: DecoderState = INITIAL_DECODER_STATE
    ) -> tuple[Float[Tensor, "path word vocabulary"], DecoderState]:
        """Return the logits of the word after each of `previous_ids`, and the decoder's state after the last.

        Args:
            paths: The result of `encode_paths`.
            previous_ids: The input words: the ground truth under teacher forcing, or else the last sample.
            state: The state that the previous call returned, to decode incrementally.
        """
        words = self.dropout(self.word_embedding(previous_ids))  # [path word width]
        lower, lower_state = _run_lstm(self.lower_lstm, words, state[0])
        context = paths.stages.compute_attention(self.lower_query(lower))
        upper, upper_state = _run_lstm(self.upper_lstm, self.dropout(torch.cat([lower, context], -1)), state[1])
        attention = paths.stages.compute_logits(self.upper_query(lower + upper)).softmax(-1)  # [path head word stage]
        output = self.output_mlp(torch.cat([lower + upper, paths.stages.aggregate_values(attention)], -1))

        zone_weights = self.zone_head(output).unflatten(-1, (self.config.heads, -1))  # [path word head zone]
        attention = rearrange(attention, "path head word stage -> path word stage head")
        evidence_weights = (attention @ zone_weights).flatten(2)  # [path word stage*zone]
        logits = self.word_head(output).float() + self.evidence_scale * (evidence_weights @ paths.evidence).float()
        return logits, (lower_state, upper_state)


def _group_by_path(row_values: Shaped[Tensor, "row 2 ..."], step_index: StepIndex) -> Shaped[Tensor, "path stage ..."]:
    """Arrange the two stages of every row in the order of its path, with zeros after the path's end."""
    return rearrange(step_index.to_grid(row_values), "step path two ... -> path (step two) ...")


def _run_lstm(
    lstm: nn.LSTM, inputs: Float[Tensor, "path word input_dim"], state: LstmState | None
) -> tuple[Float[Tensor, "path word width"], LstmState]:
    """Run `lstm` in float32. The state is batch-first, so that `select_rows` can drop finished paths from it."""
    torch_state = None if state is None else tuple(state.movedim(1, 0)[:, None].contiguous())
    with torch.autocast(inputs.device.type, enabled=False):
        outputs, (hidden, cell) = lstm(inputs.float(), torch_state)
    return OUTPUT_GAIN * outputs, torch.stack([hidden[0], cell[0]], 1)
