"""Automatic mask generation with either generation of SAM: a grid of point prompts, then adaptive rounds."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.preprocess.config import SegmentConfig
from gsvln.preprocess.semantics.interfaces import Masks
from gsvln.preprocess.semantics.segmenters.sam_interface import ImageEmbeddings, SamModel
from gsvln.shared.devices import enable_mixed_precision
from gsvln.shared.gpu_memory import gpu_memory
from gsvln.shared.weights import Weights

# A CPU is fastest on batches that fit its cache, and a GPU on the largest that fit its memory.
CPU_BATCH_PIXELS = 768**2
CPU_PROMPTS_PER_IMAGE = 8
MAX_GPU_IMAGE_BATCH_SIZE = 24
MAX_GPU_PROMPT_BATCH_SIZE = 256
IMAGE_BYTES_PER_PIXEL = 400  # GPU memory to encode an image, per input pixel
PROMPT_BYTES_PER_PIXEL = 40  # GPU memory to decode a prompt, per input pixel

GRID_SIZE = 28  # cells per side of the grid of adaptive prompts; duplicates are compared at about twice this
DUPLICATE_IOU = 0.7
SMALL_MASK_FRACTION = 0.03  # of the image area
HIGH_QUALITY = 0.8  # predicted IoU
CONTRAST_WEIGHT = 2.0
MAX_CONTRAST = 0.25
MIN_PROMPT_SCORE = 0.2
KERNEL_SIGMA = 1.5  # in cells, of the Gaussian that smooths the uncovered area and suppresses nearby prompts


@dataclass
class SamSegmenter:
    """A `Segmenter` that runs the prompting loop of `segment_images` on a SAM model."""

    sam: SamModel
    config: SegmentConfig

    def __post_init__(self) -> None:
        self.image_size = self.sam.image_size

    @staticmethod
    def from_weights(weights: Weights, config: SegmentConfig, device: torch.device) -> "SamSegmenter":
        """Load a segmenter from a checkpoint of either generation.

        Args:
            weights: A .safetensors file of SAM 2.1, or one of Meta's .pth checkpoints of SAM 1.
            config: The prompting settings, and the input resolution of SAM 2.1.
            device: The device to run on.
        """
        # The libraries are slow to import, so only the one that the checkpoint needs is imported.
        if weights.path.suffix == ".safetensors":
            from gsvln.preprocess.semantics.segmenters.sam2 import load_sam2

            return SamSegmenter(load_sam2(weights, config.image_size, device), config)
        from gsvln.preprocess.semantics.segmenters.sam1 import load_sam1

        return SamSegmenter(load_sam1(weights, device), config)

    def __call__(self, images: Float[Tensor, "image 3 size size"]) -> Masks:
        """Segment `images`, as the `Segmenter` protocol requires."""
        return segment_images(self.sam, images, self.config)


@torch.no_grad()
def segment_images(sam: SamModel, images: Float[Tensor, "image 3 size size"], config: SegmentConfig) -> Masks:
    """Prompt SAM on a regular grid, then for `config.rounds` rounds at points that the masks do not yet explain.

    Args:
        sam: The model to prompt.
        images: RGB in [0, 1], with a side of `sam.image_size`.
        config: The prompt counts, and the thresholds that a mask must pass.

    Returns:
        The deduplicated masks of all images. The masks of an image do not depend on the other images.
    """
    device = images.device
    image_count = len(images)
    image_batch_size, prompt_batch_size = _select_batch_sizes(sam.image_size, images.is_cuda)
    embeddings = _encode_in_batches(sam, images, image_batch_size)

    coordinates = (torch.arange(config.grid, device=device) + 0.5) / config.grid
    image_indices = torch.arange(image_count, device=device).repeat_interleave(config.grid**2)  # (prompt,)
    points = torch.cartesian_prod(coordinates, coordinates).repeat(image_count, 1)  # (prompt, 2)
    logit_size = sam.image_size // 4
    masks = Masks(image_indices[:0], points.new_zeros(0), points.new_zeros(0, logit_size, logit_size))
    prompted_cells = points.new_zeros(image_count, GRID_SIZE, GRID_SIZE)
    contrast = _compute_local_contrast(images)
    for round_index in range(config.rounds + 1):
        mask_batches = [masks]
        for start in range(0, len(points), prompt_batch_size):
            batch = slice(start, start + prompt_batch_size)
            mask_batches.append(_predict_masks(sam, embeddings, image_indices[batch], points[batch], config))
        masks = _remove_duplicates(mask_batches)
        if round_index < config.rounds:
            x, y = (points * GRID_SIZE).long().unbind(-1)
            prompted_cells[image_indices, y, x] = 1
            image_indices, points = _select_prompts(masks, prompted_cells, contrast, config.prompts_per_round)
    return masks


def _select_batch_sizes(image_size: int, is_cuda: bool) -> tuple[int, int]:
    """Return the number of images to encode, and of prompts to decode, in one forward pass."""
    if not is_cuda:
        image_batch_size = max(CPU_BATCH_PIXELS // image_size**2, 1)
        return image_batch_size, CPU_PROMPTS_PER_IMAGE * image_batch_size
    image_batch_size = gpu_memory.select_batch_size(MAX_GPU_IMAGE_BATCH_SIZE, IMAGE_BYTES_PER_PIXEL * image_size**2)
    prompt_batch_size = gpu_memory.select_batch_size(MAX_GPU_PROMPT_BATCH_SIZE, PROMPT_BYTES_PER_PIXEL * image_size**2)
    return image_batch_size, prompt_batch_size


def _encode_in_batches(sam: SamModel, images: Float[Tensor, "image 3 size size"], batch_size: int) -> ImageEmbeddings:
    with enable_mixed_precision(images.device):
        batches = [sam.encode_images(batch) for batch in images.split(batch_size)]
        return [torch.cat(level) for level in zip(*batches, strict=True)]


def _predict_masks(
    sam: SamModel,
    embeddings: ImageEmbeddings,
    image_indices: Int[Tensor, " prompt"],
    points: Float[Tensor, "prompt 2"],
    config: SegmentConfig,
) -> Masks:
    """Decode a batch of prompts, and return the masks that pass the quality and stability thresholds."""
    with enable_mixed_precision(points.device):
        prompt_indices, quality, logits = sam.decode_masks(embeddings, image_indices, points, config.min_quality)
    # SAM's stability score: the IoU between the masks at thresholds of +1 and −1.
    stability = (logits > 1).sum((2, 3)) / (logits > -1).sum((2, 3)).clamp(min=1)  # (selected, 3)
    is_accepted = (quality > config.min_quality) & (stability > config.min_stability)
    rows, outputs = is_accepted.nonzero(as_tuple=True)
    return Masks(image_indices[prompt_indices[rows]], quality[rows, outputs], logits[rows, outputs])


def _remove_duplicates(mask_batches: list[Masks]) -> Masks:
    """Concatenate `mask_batches`, and suppress every mask that duplicates a higher-quality mask of its image."""
    image_indices = torch.cat([masks.image for masks in mask_batches])
    quality = torch.cat([masks.quality for masks in mask_batches])
    logits = torch.cat([masks.logits for masks in mask_batches])
    stride = max(logits.shape[-1] // (2 * GRID_SIZE), 1)
    order = quality.argsort(descending=True, stable=True)
    cells = (logits[:, ::stride, ::stride] > 0).flatten(1)[order].float()  # (mask, cell)
    areas = cells.sum(1)
    intersections = cells @ cells.T  # (mask, mask)
    unions = areas + areas[:, None] - intersections
    is_same_image = image_indices[order] == image_indices[order, None]
    is_duplicate = (intersections >= DUPLICATE_IOU * unions) & is_same_image
    selected = order[~is_duplicate.triu(1).any(0)]
    return Masks(image_indices[selected], quality[selected], logits[selected])


def _compute_local_contrast(images: Float[Tensor, "image 3 size size"]) -> Float[Tensor, "image grid grid"]:
    """Return the colour distance of every cell from the median of its 5×5 neighbourhood.

    The distance is high on a small object, and low along a straight edge.
    """
    colours = F.adaptive_avg_pool2d(images, GRID_SIZE)  # (image, 3, grid, grid)
    padded = F.pad(colours, (2, 2, 2, 2), mode="replicate")
    windows = padded.unfold(2, 5, 1).unfold(3, 5, 1).flatten(4)  # (image, 3, grid, grid, 25)
    return (colours - windows.median(-1).values).norm(dim=1).clamp(max=MAX_CONTRAST)


def _select_prompts(
    masks: Masks,
    prompted_cells: Float[Tensor, "image grid grid"],
    contrast: Float[Tensor, "image grid grid"],
    max_count: int,
) -> tuple[Int[Tensor, " prompt"], Float[Tensor, "prompt 2"]]:
    """Greedily select up to `max_count` well-separated prompts per image, and return their images and points."""
    offsets = torch.arange(GRID_SIZE, device=contrast.device)
    kernel = (-((offsets - offsets[:, None]) ** 2) / (2 * KERNEL_SIGMA**2)).exp()  # (grid, grid), separable
    scores = _score_cells(masks, prompted_cells, contrast, kernel)
    best_cells = []
    best_scores = []
    for _ in range(max_count):
        score, cell = scores.flatten(1).max(1)  # (image,)
        proximity = kernel[cell // GRID_SIZE, :, None] * kernel[cell % GRID_SIZE, None, :]  # (image, grid, grid)
        scores = scores * (1 - proximity) ** 2
        best_cells.append(cell)
        best_scores.append(score)
    image_indices, ranks = (torch.stack(best_scores, 1) > MIN_PROMPT_SCORE).nonzero(as_tuple=True)
    cells = torch.stack(best_cells, 1)[image_indices, ranks]  # (prompt,)
    points = (torch.stack([cells % GRID_SIZE, cells // GRID_SIZE], -1) + 0.5) / GRID_SIZE
    return image_indices, points


def _score_cells(
    masks: Masks,
    prompted_cells: Float[Tensor, "image grid grid"],
    contrast: Float[Tensor, "image grid grid"],
    kernel: Float[Tensor, "grid grid"],
) -> Float[Tensor, "image grid grid"]:
    """Score every cell as a prompt: high deep inside an uncovered area, or at high contrast inside a large mask."""
    cells = masks.to_binary(GRID_SIZE, GRID_SIZE).float()  # (mask, grid, grid)
    is_small = cells.mean((1, 2), keepdim=True) < SMALL_MASK_FRACTION
    # A large mask of low quality may contain several objects, so its cells count as uncovered.
    cells *= is_small | (masks.quality > HIGH_QUALITY)[:, None, None]
    is_uncovered = torch.zeros_like(prompted_cells).index_add_(0, masks.image, cells) == 0
    is_outside_small_masks = torch.zeros_like(prompted_cells).index_add_(0, masks.image, cells * is_small) == 0
    eligible = 1 - F.max_pool2d(prompted_cells, kernel_size=3, stride=1, padding=1)  # 0 beside an earlier prompt
    uncovered = is_uncovered * eligible
    uncovered_density = (kernel @ uncovered @ kernel) * uncovered / kernel.sum(0).max() ** 2
    return (uncovered_density + CONTRAST_WEIGHT * contrast * is_outside_small_masks) * eligible
