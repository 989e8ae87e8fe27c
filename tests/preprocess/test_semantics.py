"""Tests of the segmenters, the encoders, grouping by mask, and the embedding of groups."""

import re
import shutil
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import normalize

from gsvln.preprocess.cameras import make_cube_cameras
from gsvln.preprocess.config import ClipConfig, GroupConfig
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.objects import embed_objects
from gsvln.preprocess.semantics.embedding import embed_panoramas
from gsvln.preprocess.semantics.encoders.clip import ClipEncoder, load_clip_encoder
from gsvln.preprocess.semantics.encoders.open_clip import OpenClipEncoder, load_open_clip
from gsvln.preprocess.semantics.grouping.groups import describe_groups, group_by_mask, rasterize_masks
from gsvln.preprocess.semantics.interfaces import Masks
from gsvln.preprocess.semantics.segmenters.prompting import SamSegmenter, segment_images
from gsvln.preprocess.semantics.segmenters.sam2 import Sam2
from gsvln.shared import devices, geometry, weights
from gsvln.shared.errors import UserError
from gsvln.shared.geometry import compute_view_rotation
from tests.helpers.fakes import FAST_CONFIG, DtypeRecorder, write_tiny_clip
from tests.helpers.synthetic import make_box_room

CPU = torch.device("cpu")
CUBE = make_cube_cameras(compute_view_rotation(0.0, 0.0), 64, CPU)
SEGMENT_CONFIG = replace(FAST_CONFIG.segment, image_size=448, rounds=1)
WALL_TEXTS = ["a red wall", "a green wall", "a blue wall"]
WALL_LABELS = [0, 1, 3]  # the sides of the box room that have those colours

# Regex substitutions, applied in order, from the parameter names of transformers' SAM to those of Meta's.
NECK_INDICES = {"conv1": 0, "layer_norm1": 1, "conv2": 2, "layer_norm2": 3}
DOWNSCALING_INDICES = {"conv1": 0, "layer_norm1": 1, "conv2": 3, "layer_norm2": 4, "conv3": 6}
UPSCALING_INDICES = {"conv1": 0, "layer_norm": 1, "conv2": 3}
SAM_KEY_SUBSTITUTIONS = [
    ("^vision_encoder", "image_encoder"),
    (r"image_encoder\.layers", "image_encoder.blocks"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    *[(rf"neck\.{name}", f"neck.{index}") for name, index in NECK_INDICES.items()],
    *[(rf"mask_embed\.{name}", f"mask_downscaling.{index}") for name, index in DOWNSCALING_INDICES.items()],
    *[(f"upscale_{name}", f"output_upscaling.{index}") for name, index in UPSCALING_INDICES.items()],
    ("layer_norm", "norm"),
    (r"\.point_embed\.", ".point_embeddings."),
    (
        r".*shared_(image_)?embedding\.positional_embedding",
        "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix",
    ),
    (r"(mlps\.\d|prediction_head)\.layers\.0", r"\1.layers.1"),
    ("proj_in", "layers.0"),
    ("proj_out", "layers.2"),
]


def load_sam(name, config=SEGMENT_CONFIG):
    return SamSegmenter.from_weights(weights.find_weights(str(name), weights.SAM_FILES), config, CPU).sam


def load_encoder(name):
    return load_clip_encoder(weights.find_weights(str(name), weights.CLIP_FILES), CPU)


@pytest.fixture(scope="module")
def sam():
    return load_sam(weights.SAM)


def make_disc_mask(size, centre_x=0.5):
    coordinates = (torch.arange(size) + 0.5) / size
    return (coordinates - centre_x) ** 2 + (coordinates[:, None] - 0.5) ** 2 < 0.2**2


def make_disc_image(size, centre_x=0.5):
    """Return a batch of one image: a red disc on a light background."""
    red = torch.tensor([0.8, 0.1, 0.1])[:, None, None]
    background = torch.tensor([0.8, 0.8, 0.7])[:, None, None]
    return torch.where(make_disc_mask(size, centre_x), red, background)[None]


def compute_best_iou(masks: Masks, expected_mask):
    pixels = masks.to_binary(*expected_mask.shape)
    return ((pixels & expected_mask).sum((1, 2)) / (pixels | expected_mask).sum((1, 2))).max()


def group_masks(masks, config):
    labels = group_by_mask(rasterize_masks(masks, CUBE.width), config).labels
    return describe_groups(torch.from_numpy(labels), CUBE)


def make_masks(cube_masks):
    """Convert binary masks of shape (mask, 6, size, size) to `Masks`, with an entry for every non-empty face."""
    pixels = cube_masks.flatten(0, 1)
    rows = pixels.any((1, 2)).nonzero()[:, 0]
    return Masks(image=rows % 6, quality=torch.ones(len(rows)), logits=pixels[rows] * 20.0 - 10)


def classify_features(encoder, features, texts):
    """Return the index of the most similar text for every row of `features`."""
    return (features @ encoder.embed_texts(texts).numpy().T).argmax(1).tolist()


def test_optimized_sam2_decoder_matches_transformers(sam: Sam2):
    images = torch.cat([make_disc_image(448), make_disc_image(448, centre_x=0.3)])
    points = torch.tensor([[0.5, 0.4], [0.2, 0.6]])
    _, quality, logits = sam.decode_masks(sam.encode_images(images), torch.arange(2), points, min_quality=0)
    expected = sam.model((images - sam.mean) / sam.std, input_points=points[:, None, None] * 448 - 0.5)
    torch.testing.assert_close(logits, expected.pred_masks[:, 0], atol=2e-3, rtol=0)
    torch.testing.assert_close(quality, expected.iou_scores[:, 0], atol=1e-4, rtol=0)


def test_sam2_masks_do_not_depend_on_the_batch(sam):
    image = make_disc_image(448, centre_x=0.3)
    expected_mask = make_disc_mask(448, centre_x=0.3)
    single_masks = segment_images(sam, image, SEGMENT_CONFIG)
    batched_masks = segment_images(sam, torch.cat([make_disc_image(448), image]), SEGMENT_CONFIG).select_images(1, 2)
    assert compute_best_iou(single_masks, expected_mask) > 0.95
    assert compute_best_iou(batched_masks, expected_mask) > 0.95
    has_same_coverage = single_masks.to_binary(64, 64).any(0) == batched_masks.to_binary(64, 64).any(0)
    assert has_same_coverage.float().mean() > 0.99


def test_segmentation_without_masks_gives_one_group(sam):
    masks = segment_images(sam, make_disc_image(448), replace(SEGMENT_CONFIG, min_quality=1.0, prompts_per_round=1))
    assert len(masks.image) == 0
    assert len(group_masks(masks, GroupConfig())) == 1


def test_a_viewpoint_without_objects_gives_empty_arrays(clip):
    panorama, _ = make_box_room(64)
    objects = embed_objects(clip, panorama, [], ClipConfig())
    assert objects.features.shape == (0, 512)
    assert objects.directions.shape == (0, 3)


def test_bfloat16_embeddings_are_close_to_float32(bfloat16_cpu, monkeypatch):
    image = make_disc_image(128)
    regions = (torch.arange(16) < 6)[None, None]
    embeddings = load_encoder(weights.CLIP_B32).embed_with_regions(image, regions)
    monkeypatch.setenv(devices.FLOAT32_ENV_VAR, "1")
    expected = load_encoder(weights.CLIP_B32).embed_with_regions(image, regions)
    assert not torch.equal(embeddings, expected)  # Equality would mean that both ran in the same precision.
    assert (embeddings * expected).sum(-1).min() > 0.995


def test_sam2_segments_a_disc_in_bfloat16(bfloat16_cpu):
    config = replace(SEGMENT_CONFIG, image_size=224, grid=1, prompts_per_round=1)
    sam = load_sam(weights.SAM, config)
    with DtypeRecorder() as recorder:
        masks = segment_images(sam, make_disc_image(224), config)
    assert torch.bfloat16 in recorder.dtypes
    assert compute_best_iou(masks, make_disc_mask(224)) > 0.9


def test_sam1_vit_b_checkpoint_segments_a_disc(tmp_path):
    state_dict = {}
    for key, tensor in load_file(weights.find_weights("facebook/sam-vit-base", weights.SAM_FILES).path).items():
        for pattern, replacement in SAM_KEY_SUBSTITUTIONS:
            key = re.sub(pattern, replacement, key)
        state_dict[key] = tensor
    torch.save(state_dict, tmp_path / "sam_vit_b.pth")
    sam = load_sam(tmp_path / "sam_vit_b.pth")
    masks = segment_images(sam, make_disc_image(sam.image_size), replace(SEGMENT_CONFIG, grid=1, prompts_per_round=2))
    assert compute_best_iou(masks, make_disc_mask(sam.image_size)) > 0.95


def test_an_incomplete_clip_checkpoint_is_rejected(tmp_path):
    weights_name, config_name = weights.CLIP_FILES
    config_path = weights.find_weights(weights.CLIP_B32, weights.CLIP_FILES).path.with_name(config_name)
    shutil.copyfile(config_path, tmp_path / config_name)
    save_file({"logit_scale": torch.ones(())}, tmp_path / weights_name)
    with pytest.raises(UserError, match="not a complete open_clip"):
        load_encoder(tmp_path)


def test_an_incomplete_sam_checkpoint_is_rejected(tmp_path):
    torch.save({"image_encoder.pos_embed": torch.zeros(1, 768)}, tmp_path / "sam.pth")
    with pytest.raises(UserError, match="not a complete SAM"):
        load_sam(tmp_path / "sam.pth")


def test_clip_encoder_matches_open_clip_with_and_without_regions(clip):
    path = weights.find_weights(weights.CLIP_B32, weights.CLIP_FILES).path
    reference = open_clip.create_model("ViT-B-32-quickgelu", pretrained=str(path)).eval().requires_grad_(False)
    images = torch.cat([make_disc_image(224), make_disc_image(224, centre_x=0.3)])
    regions = torch.arange(49) < torch.tensor([[9, 0], [20, 30]])[..., None]
    expected_images = reference.encode_image((images - clip.mean) / clip.std, normalize=True)
    expected_texts = reference.encode_text(open_clip.tokenize("a sofa"), normalize=True)
    assert (clip.embed_images(images) * expected_images).sum(1).min() > 0.999
    assert (clip.embed_with_regions(images, regions)[:, 0] * expected_images).sum(1).min() > 0.999
    torch.testing.assert_close(clip.embed_texts(["a sofa"]), expected_texts)


@pytest.mark.parametrize(
    ("vision_options", "text_options"),
    [
        ({"pool_type": "avg"}, {"context_length": 16}),
        ({"pool_type": "avg", "final_ln_after_pool": True, "no_ln_pre": True}, {"mlp_ratio": 2}),
        ({"pool_type": "avg_all", "pos_embed_type": "sin_cos_2d", "patch_dropout": 0.5}, {}),
        ({"ls_init_value": 0.1}, {"ls_init_value": 0.1}),
        ({"act_kwargs": {"approximate": "tanh"}, "final_ln_after_pool": True}, {"norm_kwargs": {"eps": 0.01}}),
    ],
)
def test_clip_encoder_matches_open_clip_for_supported_options(tmp_path, monkeypatch, vision_options, text_options):
    monkeypatch.setenv(devices.FLOAT32_ENV_VAR, "1")
    reference, checkpoint = write_tiny_clip(tmp_path, vision_options, text_options)
    encoder = load_open_clip(checkpoint, ClipConfig(), CPU)
    assert isinstance(encoder, ClipEncoder)

    images = torch.rand(2, 3, 64, 64)
    expected = reference.encode_image((images - encoder.mean) / encoder.std, normalize=True)
    with_regions = encoder.embed_with_regions(images, (torch.arange(16) < 5).expand(2, 1, 16))
    torch.testing.assert_close(encoder.embed_images(images), expected)
    torch.testing.assert_close(with_regions[:, 0], expected)
    assert not torch.allclose(with_regions[:, 1], expected, atol=1e-3)

    texts = ["a sofa", "a long way " * 40]
    token_ids = open_clip.tokenize(texts, reference.context_length)
    torch.testing.assert_close(encoder.embed_texts(texts), reference.encode_text(token_ids, normalize=True))


@pytest.mark.parametrize(
    ("vision_options", "text_options"),
    [({"qk_norm": True}, {}), ({}, {"pool_type": "last"}), ({}, {"no_causal_mask": True})],
)
def test_unsupported_options_use_the_open_clip_forward_pass(tmp_path, monkeypatch, vision_options, text_options):
    monkeypatch.setenv(devices.FLOAT32_ENV_VAR, "1")
    reference, checkpoint = write_tiny_clip(tmp_path, vision_options, text_options)
    encoder = load_open_clip(checkpoint, ClipConfig(), CPU)
    assert isinstance(encoder, OpenClipEncoder)
    assert encoder.image_size(224) == 64

    images = torch.rand(2, 3, 64, 64)
    normalized_images = normalize(images, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    expected_texts = reference.encode_text(open_clip.tokenize("a sofa"), normalize=True)
    torch.testing.assert_close(encoder.embed_images(images), reference.encode_image(normalized_images, normalize=True))
    torch.testing.assert_close(encoder.embed_texts(["a sofa"]), expected_texts)
    assert encoder.embed_images(images[:0]).shape == (0, 16)

    save_file({"logit_scale": torch.ones(())}, checkpoint.path)
    with pytest.raises(UserError, match="cannot load"):
        load_open_clip(checkpoint, ClipConfig(), CPU)


@pytest.mark.slow
def test_siglip_region_embeddings_match_the_wall_colours():
    config = ClipConfig("timm/ViT-B-16-SigLIP", instances="region")
    encoder = PretrainedModel(config).load(CPU)
    panorama, labels = make_box_room(128)
    [semantics] = embed_panoramas(
        encoder, [panorama], [describe_groups(labels, panorama.get_cube_cameras(128))], config
    )
    assert semantics.view_clip.shape == (36, 768)
    assert classify_features(encoder, semantics.features[WALL_LABELS], WALL_TEXTS) == [0, 1, 2]


@pytest.mark.slow
def test_siglip_encoder_matches_open_clip_and_attends_to_the_masked_object():
    model = PretrainedModel(ClipConfig())
    encoder = model.load(CPU)
    reference = OpenClipEncoder.from_weights(model.weights, CPU)
    texts = ["a red circle", "a blue square"]
    image = make_disc_image(224, centre_x=0.25)
    image[0, :, 70:160, 125:215] = torch.tensor([0.1, 0.1, 0.8])[:, None, None]
    torch.testing.assert_close(encoder.embed_texts(texts), reference.embed_texts(texts))
    torch.testing.assert_close(encoder.embed_images(image), reference.embed_images(image))

    disc_coverage = F.avg_pool2d(make_disc_mask(224, centre_x=0.25)[None].float(), 16)
    coverage = torch.cat([disc_coverage, disc_coverage.flip(2)]).flatten(1)
    embeddings = encoder.embed_masked(image.repeat(2, 1, 1, 1), coverage)
    assert (embeddings @ encoder.embed_texts(texts).T).argmax(0).tolist() == [0, 1]
    reduced_size = encoder.get_reduced_size(224)
    reduced_coverage = F.adaptive_avg_pool2d(coverage.view(2, 14, 14), encoder.region_grid(reduced_size)).flatten(1)
    [embeddings] = encoder.embed_parts(F.interpolate(image, reduced_size, mode="area"), reduced_coverage[None])
    assert (embeddings @ encoder.embed_texts(texts).T).argmax(0).tolist() == [0, 1]


def test_a_wall_embedding_excludes_the_objects_on_the_wall(clip):
    panorama, side_labels = make_box_room(128)
    labels = torch.zeros_like(side_labels)
    labels[:, 24:104, 24:104] = 1
    panorama.colour[:] = torch.tensor([[40, 160, 40], [200, 30, 30]], dtype=torch.uint8)[labels]
    groups = describe_groups(labels, panorama.get_cube_cameras(128), is_structural=np.array([1, 0]))
    [semantics] = embed_panoramas(clip, [panorama], [groups], FAST_CONFIG.clip)
    assert classify_features(clip, semantics.features, ["plain green", "a red square"]) == [0, 1]


@pytest.mark.parametrize("instances", ["masked", "faces", "both", "crop", "region"])
def test_group_embeddings_match_the_wall_colours(clip, instances):
    panorama, labels = make_box_room(128)
    groups = describe_groups(labels, panorama.get_cube_cameras(128))
    [semantics] = embed_panoramas(clip, [panorama], [groups], replace(FAST_CONFIG.clip, instances=instances))
    assert classify_features(clip, semantics.features[WALL_LABELS], WALL_TEXTS) == [0, 1, 2]


def test_face_embeddings_ignore_the_batch_and_follow_the_view_directions(clip):
    panorama, labels = make_box_room(128)
    groups = describe_groups(labels, panorama.get_cube_cameras(128))
    single_group = describe_groups(torch.zeros_like(labels), panorama.get_cube_cameras(128))
    config = replace(FAST_CONFIG.clip, instances="faces")
    [semantics] = embed_panoramas(clip, [panorama], [groups], config)
    [_, batched_semantics] = embed_panoramas(clip, [panorama, panorama], [single_group, groups], config)
    np.testing.assert_allclose(semantics.features, batched_semantics.features, atol=0.01)

    view_directions = geometry.WORLD_FROM_VIEWS[:, :, 2]
    facing_views = (view_directions @ groups.directions[WALL_LABELS].numpy().T).argmax(0)
    assert classify_features(clip, semantics.view_clip[facing_views], WALL_TEXTS) == [0, 1, 2]


def test_an_object_across_a_cube_edge_is_one_group():
    edge_direction = F.normalize(torch.tensor([1.0, 1.0, 0.0]), dim=0)
    angular_radius = 0.3
    sphere_mask = F.normalize(CUBE.compute_rays(), dim=-1) @ edge_direction > np.cos(angular_radius)
    groups = group_masks(make_masks(sphere_mask[None]), GroupConfig())
    assert sphere_mask.any((1, 2)).sum() == 2
    assert (groups.labels == sphere_mask).float().mean() > 0.999
    assert float(groups.directions[1] @ edge_direction) > 0.999
    assert groups.solid_angles[1] == pytest.approx(2 * np.pi * (1 - np.cos(angular_radius)), rel=0.05)


def test_a_panorama_without_masks_is_one_group_that_covers_the_sphere():
    groups = group_masks(make_masks(torch.zeros(1, 6, 64, 64, dtype=torch.bool)), GroupConfig())
    assert groups.solid_angles.tolist() == pytest.approx([4 * np.pi], rel=1e-3)


@given(seed=st.integers(0, 1000), max_instances=st.integers(1, 20))
def test_groups_partition_the_pixels_and_respect_max_instances(seed, max_instances):
    noise = torch.rand(5, 6, 4, 4, generator=torch.Generator().manual_seed(seed))
    masks = make_masks(F.interpolate(noise, 64, mode="bilinear") > 0.7)
    groups = group_masks(masks, GroupConfig(max_instances=max_instances))
    assert groups.labels.unique().tolist() == list(range(len(groups)))
    assert len(groups) <= max_instances
    assert groups.solid_angles.sum() == pytest.approx(4 * np.pi, rel=1e-3)
