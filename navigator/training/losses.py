"""Custom losses, which `--train.losses` names by import path and which are added to the imitation loss."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from gsvln.navigator.config import ModelConfig
from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.model.interface import NavigationPolicy
from gsvln.navigator.model.state import PolicyOutput
from gsvln.navigator.plugins import construct_plugin, import_plugin, validate_signature
from gsvln.shared.errors import UserError


@dataclass(frozen=True)
class LossInput:
    """The argument of a custom loss: the trajectories of a micro-batch, with one row for each step of each episode.

    A loss returns either one value for each row, which is weighted and summed like the imitation loss, or a scalar,
    which is taken to be a mean over `episodes`.
    """

    policy: NavigationPolicy
    output: PolicyOutput  # the logits, the object logits and the extras, with gradients
    teacher_actions: Int[Tensor, " row"]
    goal_distances_m: Float[Tensor, " row"]  # the shortest-path distance from the agent to the goal
    episode_indices: Int[Tensor, " row"]  # into `episodes`
    steps: Int[Tensor, " row"]
    episodes: Sequence[Episode]
    is_pretraining: bool

    @property
    def action_mask(self) -> Bool[Tensor, "row 1+slot"]:
        """Return which actions are allowed. The logits of the others are −inf."""
        return ~self.output.logits.isneginf()


def resolve_loss(import_path: str) -> Any:
    """Import the function or `nn.Module` class at `import_path`, and check that it implements the interface."""
    loss = import_plugin(import_path)
    description = f"the loss {import_path}"
    if inspect.isfunction(loss):
        validate_signature(description, loss, ["inputs"])
    elif issubclass(loss, nn.Module):
        validate_signature(description, loss.forward, ["self", "inputs"])
        validate_signature(description, loss.__init__, ["self", "config"] if _has_config_parameter(loss) else ["self"])
    else:
        raise UserError(f"{description} must be a function or a subclass of torch.nn.Module, got {loss!r}.")
    return loss


class CustomLosses(nn.Module):
    """The losses at `import_paths`. A class is constructed with `config`, unless its constructor has no parameter."""

    def __init__(self, import_paths: Sequence[str], config: ModelConfig) -> None:
        super().__init__()
        self._losses: dict[str, Callable[[LossInput], Any]] = {}
        for index, import_path in enumerate(import_paths):
            loss = resolve_loss(import_path)
            if inspect.isclass(loss):
                arguments = [config] if _has_config_parameter(loss) else []
                loss = construct_plugin(import_path, loss, *arguments)
                self.add_module(str(index), loss)
            self._losses[import_path] = loss

    def __len__(self) -> int:
        return len(self._losses)

    def forward(
        self, inputs: LossInput, row_weights: Float[Tensor, " row"], batch_fraction: float
    ) -> dict[str, Float[Tensor, ""]]:
        """Return the micro-batch's term of every loss, by import path.

        Args:
            inputs: The micro-batch.
            row_weights: The weight of every row in the imitation loss of the global batch.
            batch_fraction: The micro-batch's fraction of the episodes of the global batch.
        """
        terms = {}
        for import_path, loss in self._losses.items():
            values = loss(inputs)
            shape = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            if shape not in ((), tuple(row_weights.shape)):
                raise UserError(
                    f"the loss {import_path} must return a scalar tensor or one of shape [row] = "
                    f"{tuple(row_weights.shape)}, got {shape}."
                )
            if not values.isfinite().all():
                raise UserError(
                    f"the loss {import_path} returned NaN or infinity. The logits of forbidden actions are −inf: "
                    "exclude them with inputs.action_mask."
                )
            terms[import_path] = (values.float() * (row_weights if values.ndim else batch_fraction)).sum()
        return terms


def _has_config_parameter(loss_class: Any) -> bool:
    return loss_class.__init__ is not nn.Module.__init__ and len(inspect.signature(loss_class.__init__).parameters) > 1
