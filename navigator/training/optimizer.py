"""The optimizer and its learning-rate schedule."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from gsvln.navigator.config import TrainConfig
from gsvln.navigator.training.muon import Muon

MIN_MUON_DIM = 32  # A matrix with a shorter side is trained by AdamW.
PRETRAINED_MODULE = "bert"
WARMUP_FRACTION = 0.03
DECAY_FRACTION = 0.4
MIN_WARMUP_PROGRESS = 1e-3  # Keeps the learning rate of the first step above zero.


def compute_lr_multiplier(progress: float) -> float:
    """Return the learning-rate multiplier at `progress` in [0, 1]: 3% linear warmup, constant, 40% linear decay."""
    warmup = max(progress, MIN_WARMUP_PROGRESS) / WARMUP_FRACTION
    decay = (1 - progress) / DECAY_FRACTION
    return min(warmup, decay, 1)


class MuonAdamW:
    """Muon for the matrices that are trained from scratch, where it converges in fewer steps, and AdamW for the rest.

    Args:
        model: The module to train. Any submodule named `PRETRAINED_MODULE` gets the text encoder's learning rate.
        config: The peak learning rates, and the weight decay, which applies to matrices only.
    """

    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self._parameter_names: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        muon_parameters = []
        adamw_parameters = defaultdict(list)
        for parameter, name in self._parameter_names.items():
            is_pretrained = PRETRAINED_MODULE in name.split(".")
            is_matrix = parameter.ndim == 2
            if is_matrix and not is_pretrained and min(parameter.shape) >= MIN_MUON_DIM:
                muon_parameters.append(parameter)
            else:
                peak_lr = config.text_rate if is_pretrained else config.rate
                weight_decay = config.weight_decay if is_matrix else 0.0
                adamw_parameters[peak_lr, weight_decay].append(parameter)
        adamw_groups = [
            {"params": parameters, "peak_lr": peak_lr, "weight_decay": weight_decay}
            for (peak_lr, weight_decay), parameters in adamw_parameters.items()
        ]
        self._optimizers = (
            torch.optim.AdamW(adamw_groups, betas=(0.9, 0.98), fused=True),
            Muon([{"params": muon_parameters, "peak_lr": config.rate}], config.weight_decay, config.muon_block_rows),
        )

    def step(self, lr_multiplier: float) -> None:
        """Update the parameters at `lr_multiplier` times their peak learning rates, and clear the gradients."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_multiplier
            optimizer.step()
            optimizer.zero_grad()

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the optimizer state, keyed by `<parameter name>.<state name>`."""
        return {
            f"{self._parameter_names[parameter]}.{state_name}": tensor
            for optimizer in self._optimizers
            for parameter, parameter_state in optimizer.state.items()
            for state_name, tensor in parameter_state.items()
        }

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Load the optimizer state from `tensors`, in the format of `get_state_tensors`."""
        parameter_states: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            parameter_name, _, state_name = key.rpartition(".")
            parameter_states[parameter_name][state_name] = tensor
        for optimizer in self._optimizers:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            names = [self._parameter_names[parameter] for parameter in parameters]
            state = {index: parameter_states[name] for index, name in enumerate(names) if name in parameter_states}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
