"""The interfaces of a segmenter and of an image-text encoder. Images are RGB in [0, 1], on the model's device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gsvln.shared.devices import enable_mixed_precision
from gsvln.shared.gpu_memory import gpu_memory

DEFAULT_GRID_SIZE = 14  # cells per side of the grid on which regions are specified
MIN_CELL_COVERAGE = 0.3  # for a cell to belong to a region, relative to the region's maximum coverage of any cell
BACKGROUND_GREY = 0.5
MAX_SMOOTHED_LOGIT = 3
CPU_BATCH_PIXELS = 4 * 224**2
MAX_GPU_BATCH_SIZE = 256
IMAGE_BYTES_PER_PIXEL = 400  # GPU memory of an encoder's forward pass


@dataclass(frozen=True)
class Masks:
    """Segmentation masks of a batch of images. They may overlap, as those of a sofa and its cushion do."""

    image: Int[Tensor, " mask"]  # index of the image in the batch
    quality: Float[Tensor, " mask"]  # the segmenter's confidence, in (0, 1]
    logits: Float[Tensor, "mask side side"]  # positive inside the mask, at any resolution

    def to_binary(self, height: int, width: int) -> Bool[Tensor, "mask height width"]:
        """Resize the logits to `height` × `width` and threshold them at zero."""
        return F.interpolate(self.logits[:, None], (height, width), mode="bilinear")[:, 0] > 0

    def smooth_logits(self) -> "Masks":
        """Return these masks after a 3×3 box filter, which removes the speckle of low-confidence masks."""
        logits = self.logits.clamp(-MAX_SMOOTHED_LOGIT, MAX_SMOOTHED_LOGIT)
        logits = F.avg_pool2d(logits[:, None], kernel_size=3, stride=1, padding=1)[:, 0]
        return Masks(self.image, self.quality, logits)

    def select_images(self, start: int, stop: int) -> "Masks":
        """Return the masks of the images with indices in [`start`, `stop`), and renumber those images from zero."""
        is_selected = (self.image >= start) & (self.image < stop)
        return Masks(self.image[is_selected] - start, self.quality[is_selected], self.logits[is_selected])


class Segmenter(Protocol):
    """A model that segments square images with a side of `image_size` pixels."""

    image_size: int

    def __call__(self, images: Float[Tensor, "image 3 size size"]) -> Masks:
        """Segment `images`. The masks of an image must not depend on the other images in the batch."""


class Encoder(ABC):
    """A model that embeds images, image regions and texts in a joint space, as float32 vectors of unit length.

    A subclass must implement `embed_texts` and `embed_images`. The default region methods are built on those two.
    """

    device: torch.device

    @abstractmethod
    def embed_texts(self, texts: list[str]) -> Float[Tensor, "text feature_dim"]:
        """Return the embedding of every string in `texts`."""

    @abstractmethod
    def embed_images(self, images: Float[Tensor, "image 3 size size"]) -> Float[Tensor, "image feature_dim"]:
        """Embed `images`: a batch of any length, including zero, with the side that `image_size` returned."""

    def image_size(self, requested_size: int) -> int:
        """Return the input side in pixels: `requested_size`, unless the model has a fixed resolution."""
        return requested_size

    def get_reduced_size(self, image_size: int) -> int:
        """Return the smallest side at which `embed_masked` and `embed_parts` work. The default is `image_size`."""
        return image_size

    def region_grid(self, image_size: int) -> int:
        """Return the cells per side of the grid on which regions are specified, for images of side `image_size`."""
        return DEFAULT_GRID_SIZE

    def embed_masked(
        self, images: Float[Tensor, "image 3 size size"], coverage: Float[Tensor, "image cell"]
    ) -> Float[Tensor, "image feature_dim"]:
        """Embed one object per image, in its context. The default sums the image and region embeddings.

        Args:
            images: A crop around every object.
            coverage: The weight of every grid cell, which rises with the object's coverage of it to a maximum of 1.
        """
        regions = coverage[:, None] >= MIN_CELL_COVERAGE  # (image, 1, cell)
        return F.normalize(self.embed_with_regions(images, regions).sum(1))

    def embed_parts(
        self, images: Float[Tensor, "image 3 size size"], coverage: Float[Tensor, "image part cell"]
    ) -> Float[Tensor, "image part feature_dim"]:
        """Embed several parts of every image. The default thresholds the parts to binary regions.

        Args:
            images: The batch of images.
            coverage: The weight of every grid cell in every part, as in `embed_masked`. It is zero for padding.
        """
        return self.embed_with_regions(images, coverage >= MIN_CELL_COVERAGE)[:, 1:]

    def embed_with_regions(
        self, images: Float[Tensor, "image 3 size size"], regions: Bool[Tensor, "image region cell"]
    ) -> Float[Tensor, "image 1+region feature_dim"]:
        """Embed every image and its regions. The default runs a forward pass on a masked crop of every region.

        Args:
            images: The batch of images.
            regions: The grid cells of every region. Empty regions are padding, and must come last.

        Returns:
            The embedding of every image, followed by those of its regions. The rows of empty regions are undefined.
        """
        embeddings = F.pad(self.embed_images(images)[:, None], (0, 0, 0, regions.shape[1]))
        grid_size = self.region_grid(images.shape[-1])
        region_grids = regions.unflatten(2, (grid_size, -1))  # (image, region, grid, grid)
        for index, image in enumerate(images):
            crops = [_crop_region(image, region) for region in region_grids[index] if region.any()]
            if crops:
                embeddings[index, 1 : 1 + len(crops)] = self.embed_images(torch.stack(crops))
        return embeddings


def in_batches(
    encode: Callable[..., Float[Tensor, "batch ... feature_dim"]],
    images: Float[Tensor, "image 3 size size"],
    *extra_inputs: Float[Tensor, "image ..."],
) -> Float[Tensor, "image ... feature_dim"]:
    """Run an image model in mixed precision, in batches that fit the device. Use it to implement `embed_images`.

    Args:
        encode: The model's forward pass. It receives a batch of `images`, then the same rows of `extra_inputs`.
        images: Any number of images, including zero.
        extra_inputs: Further tensors with a row for every image.

    Returns:
        The concatenated outputs, as float32 vectors of unit length.
    """
    inputs = (images, *extra_inputs)
    if not len(images):
        # Most models reject an empty batch, so a dummy row provides the output shape.
        dummy_inputs = [tensor.new_ones(1, *tensor.shape[1:]) for tensor in inputs]
        return in_batches(encode, *dummy_inputs)[:0]
    batch_size = max(CPU_BATCH_PIXELS // images.shape[-1] ** 2, 1)
    if images.is_cuda:
        batch_size = gpu_memory.select_batch_size(MAX_GPU_BATCH_SIZE, IMAGE_BYTES_PER_PIXEL * images.shape[-1] ** 2)
    batches = zip(*(tensor.split(batch_size) for tensor in inputs), strict=True)
    with enable_mixed_precision(images.device):
        embeddings = torch.cat([encode(*batch) for batch in batches])
    return F.normalize(embeddings.float(), dim=-1)


def _crop_region(
    image: Float[Tensor, "3 size size"], region: Bool[Tensor, "grid grid"]
) -> Float[Tensor, "3 size size"]:
    """Crop the bounding square of `region`, fill the background with grey, and resize it to the size of `image`."""
    size = image.shape[-1]
    is_inside = F.interpolate(region[None, None].float(), size)[0, 0] > 0  # (size, size)
    coordinates = is_inside.nonzero()  # (pixel, 2)
    top, left = coordinates.amin(0).tolist()
    bottom, right = (coordinates.amax(0) + 1).tolist()
    box = image.where(is_inside, BACKGROUND_GREY)[:, top:bottom, left:right]  # (3, height, width)
    side = max(box.shape[1:])
    pad_x = side - box.shape[2]
    pad_y = side - box.shape[1]
    square = F.pad(box, (pad_x // 2, pad_x - pad_x // 2, pad_y // 2, pad_y - pad_y // 2), value=BACKGROUND_GREY)
    return F.interpolate(square[None], size, mode="bilinear")[0]
