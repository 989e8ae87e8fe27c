"""`NavigationPolicy`: the base class of every policy that gsvln trains and evaluates."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from gsvln.navigator.batches import select_rows
from gsvln.navigator.config import ModelConfig
from gsvln.navigator.data.custom_records import validate_distinct_fields
from gsvln.navigator.data.feature_store import FeatureStore, RecordType, ViewpointFeatures
from gsvln.navigator.environment.state import NavState
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.model.inputs import PolicyInput
from gsvln.navigator.model.levels import list_required_records
from gsvln.navigator.model.pca import RecordPcas
from gsvln.navigator.model.state import PolicyOutput
from gsvln.navigator.model.text import InstructionTokenizer, TextBatch, TextEncoder
from gsvln.navigator.model.word_index import WordVectors, calibrate_model
from gsvln.shared.errors import UserError

log = logging.getLogger(__name__)

PADDING_LOGIT = -1e4  # Finite, so that the softmax at a viewpoint without objects is defined.


@dataclass
class StepwiseState:
    """The state of a rollout of a policy that implements `predict_action`. Each step updates it in place."""

    instructions: TextBatch
    mirror_sign: Float[Tensor, " batch"]
    episodes: Int[Tensor, " batch"]  # those that have not ended, in ascending order
    recurrent_state: Any = None


class NavigationPolicy(nn.Module):
    """A policy that gsvln trains with teacher forcing and DAgger, checkpoints, evaluates and reports on.

    A subclass adds its layers in `__init__` and implements `predict_action`. Name it with `--model.policy`:

        class MyPolicy(NavigationPolicy):
            def __init__(self, text, config, task, feature_dim):
                super().__init__(text, config, task, feature_dim)
                self.project = nn.Linear(config.components + 12, config.width)

            def predict_action(self, inputs, state):
                actions = self.project(torch.cat([inputs.actions.features, inputs.actions.positions], -1))
                scores = (actions * inputs.instructions.words[:, :1]).sum(-1)  # [batch action]
                return PolicyOutput(inputs.convert_action_scores(scores)), state

    gsvln itself calls `create_state`, `predict_step` and `replay_steps`, whose defaults call `predict_action`. A policy
    may override those three instead, as `Policy` does in order to train on whole trajectories in one pass.

    Args:
        text: The pretrained instruction encoder, whose output has `config.width` channels.
        config: The `--model.*` settings. Custom hyperparameters are in `config.option_values`.
        task: The task, which sets the step limit, object grounding, and whether nodes may be revisited.
        feature_dim: The dimension of the widest stored features. PCA reduces them to `config.components`.
    """

    extra_records: ClassVar[Sequence[RecordType]] = ()
    """Record types to load into `PolicyInput.records`, beside those that `config.levels` read."""

    def __init__(self, text: TextEncoder, config: ModelConfig, task: Task, feature_dim: int) -> None:
        super().__init__()
        self.config = config
        self.task = task
        self.feature_dim = feature_dim
        self.reads = self.list_records(config, task)
        self.text = text
        self.pca = RecordPcas(self.reads, feature_dim, config.components)

    def encode_instructions(self, token_ids: Int[Tensor, "batch word"]) -> TextBatch:
        """Encode BERT's `token_ids`, padded with 0, once per episode. Override this to replace the text encoder."""
        return self.text(token_ids)

    def predict_action(self, inputs: PolicyInput, state: Any) -> tuple[PolicyOutput, Any]:
        """Predict the logits of the global actions at one step.

        Training runs an episode twice, without gradients to sample its trajectory and then with them, so keep
        everything that depends on the episode in `state` and nothing on `self`.

        Args:
            inputs: The observation of the episodes that have not ended.
            state: None at the first step, and then the state that the previous step returned, without the rows of
                episodes that have ended.

        Returns:
            The output, and the next state: None, or tensors whose first axis is the batch, in any nesting of tuples,
            lists and dicts. Gradients flow through the state to earlier steps.
        """
        raise NotImplementedError

    @classmethod
    def list_records(cls, config: ModelConfig, task: Task) -> list[RecordType]:
        """List the record types that this class reads at each viewpoint, under `config` and `task`."""
        record_types = list(dict.fromkeys([*list_required_records(config.levels, task), *cls.extra_records]))
        validate_distinct_fields(record_types)
        return record_types

    def calibrate_buffers(
        self, sample: FeatureStore, word_vectors: WordVectors | None, tokenizer: InstructionTokenizer
    ) -> None:
        """Fit the PCAs on the unreduced `sample` before training, and project any `word_vectors` with them."""
        calibrate_model(self, self.pca, sample, word_vectors)

    def create_state(self, text: TextBatch, max_degree: int, mirrored: Bool[Tensor, " episode"] | None = None) -> Any:
        """Create the state of a rollout.

        Args:
            text: The result of `encode_instructions`.
            max_degree: The maximum number of candidates of a node.
            mirrored: The episodes that are flipped horizontally, if any.
        """
        if not isinstance(text, TextBatch):
            raise UserError(
                f"{type(self).__name__}.encode_instructions must return a TextBatch, got {type(text).__name__}."
            )
        episodes = torch.arange(len(text.ids), device=text.ids.device)
        mirror_sign = torch.ones_like(episodes, dtype=torch.float) - (0 if mirrored is None else 2 * mirrored)
        return StepwiseState(text, mirror_sign, episodes)

    def predict_step(self, state: Any, nav: NavState, features: ViewpointFeatures) -> PolicyOutput:
        """Predict one step of a rollout.

        Args:
            state: The result of `create_state`, which this call updates in place.
            nav: The topological map and the candidates of the episodes that have not ended.
            features: The records of their current viewpoints.
        """
        if len(nav.episodes) < len(state.episodes):
            rows = torch.searchsorted(state.episodes, nav.episodes)
            state.instructions = select_rows(state.instructions, rows)
            state.mirror_sign = state.mirror_sign[rows]
            state.recurrent_state = tree_map(lambda leaf: select_rows(leaf, rows), state.recurrent_state)
            state.episodes = nav.episodes
        inputs = PolicyInput(state.instructions, features, nav, state.mirror_sign, self.task)
        result = self.predict_action(inputs, state.recurrent_state)
        method_name = f"{type(self).__name__}.predict_action"
        _validate_result(method_name, result, inputs)
        output, state.recurrent_state = result
        return _mask_output(method_name, output, inputs)

    def replay_steps(self, state: Any, steps: Sequence[NavState], store: FeatureStore) -> PolicyOutput:
        """Predict all steps of finished trajectories, for training.

        Args:
            state: A new result of `create_state`.
            steps: The consecutive steps of a rollout, from its first.
            store: The records of all viewpoints.

        Returns:
            The logits and the extras of all steps, padded and concatenated along the rows.
        """
        outputs = [
            self.predict_step(state, nav, store.gather_features(nav.topological_map.current_node)) for nav in steps
        ]
        logits = _concatenate_padded([output.logits for output in outputs], -torch.inf)
        object_logits = [output.object_logits for output in outputs if output.object_logits is not None]
        extras = {name: _concatenate_padded([output.extras[name] for output in outputs]) for name in outputs[0].extras}
        return PolicyOutput(
            logits, _concatenate_padded(object_logits, PADDING_LOGIT) if object_logits else None, extras
        )


def _validate_result(method_name: str, result: Any, inputs: PolicyInput) -> None:
    """Raise `UserError` unless `result` has the types and shapes that `predict_action` documents."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], PolicyOutput)):
        actual = tuple(type(item).__name__ for item in result) if isinstance(result, tuple) else type(result).__name__
        raise UserError(f"{method_name} must return a pair (PolicyOutput, state), got {actual}.")
    output, state = result
    if getattr(output.logits, "shape", None) != inputs.action_mask.shape:
        raise UserError(
            f"{method_name} must return logits of shape [batch 1+slot] = {tuple(inputs.action_mask.shape)}, got "
            f"{_describe_shape(output.logits)}. Use inputs.convert_action_scores or convert_node_scores."
        )
    optional_masks = {
        "object_logits": inputs.objects.mask if inputs.objects else None,
        "word_attention": inputs.instructions.valid,
    }
    for name, mask in optional_masks.items():
        values = getattr(output, name)
        if values is not None and mask is not None and getattr(values, "shape", None) != mask.shape:
            raise UserError(
                f"{method_name} must return {name} of shape {tuple(mask.shape)}, got {_describe_shape(values)}."
            )

    batch_size = len(inputs.mirror_sign)

    def validate_batch_axis(leaf: Any) -> None:
        is_batched = isinstance(leaf, Tensor) and leaf.shape[:1] == (batch_size,)
        if not (is_batched or isinstance(leaf, (int, float, str, type(None)))):
            raise UserError(
                f"the state and the extras of {method_name} must be tensors whose first axis is the batch "
                f"({batch_size}), in tuples, lists or dicts, got {_describe_shape(leaf)}."
            )

    tree_map(validate_batch_axis, (state, output.extras))


def _describe_shape(value: Any) -> str:
    return str(tuple(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def _mask_output(method_name: str, output: PolicyOutput, inputs: PolicyInput) -> PolicyOutput:
    """Return `output` in float32, with the logits of forbidden actions and of padding objects masked."""
    logits = output.logits.float().masked_fill(~inputs.action_mask, -torch.inf)
    if logits.softmax(1).isnan().any():
        raise UserError(
            f"{method_name} returned logits at step {inputs.step} whose softmax is NaN. Check for attention over a "
            "fully masked set, or start another run with a lower `gsvln train --train.rate`."
        )
    object_logits = None
    if inputs.objects:
        object_logits = output.object_logits
        if object_logits is None:
            _warn_about_missing_object_logits(method_name)
            object_logits = torch.zeros_like(inputs.objects.mask)
        object_logits = object_logits.float().masked_fill(~inputs.objects.mask, PADDING_LOGIT)
    return replace(output, logits=logits, object_logits=object_logits)


@functools.cache
def _warn_about_missing_object_logits(method_name: str) -> None:
    log.warning("%s returns no object_logits, so it selects the first visible object: RGS is at chance.", method_name)


def _concatenate_padded(parts: Sequence[Shaped[Tensor, "..."]], padding_value: float = 0) -> Shaped[Tensor, "row ..."]:
    """Concatenate `parts` along the first axis, after padding every other axis to its maximum size."""
    max_shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    padded_parts = []
    for part in parts:
        padding = [size for axis in range(part.ndim - 1, 0, -1) for size in (0, max_shape[axis] - part.shape[axis])]
        padded_parts.append(F.pad(part, padding, value=padding_value))
    return torch.cat(padded_parts)
