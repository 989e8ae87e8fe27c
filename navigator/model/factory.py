"""Builds the policy that a config names: gsvln's own, or a user's `NavigationPolicy`."""

import inspect
from pathlib import Path

from gsvln.navigator.config import ModelConfig
from gsvln.navigator.data.custom_records import validate_record_types
from gsvln.navigator.data.feature_store import RecordType
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.model.interface import NavigationPolicy
from gsvln.navigator.model.policy import Policy
from gsvln.navigator.model.text import TextEncoder
from gsvln.navigator.plugins import construct_plugin, import_plugin, validate_signature
from gsvln.shared.errors import UserError


def resolve_policy_class(config: ModelConfig) -> type[NavigationPolicy]:
    """Import the class that `config.policy` names, and check that it implements the interface."""
    if config.policy is None:
        return Policy
    policy_class = import_plugin(config.policy)
    description = f"the policy {config.policy}"
    if not (inspect.isclass(policy_class) and issubclass(policy_class, NavigationPolicy)):
        raise UserError(f"{description} must be a subclass of gsvln.NavigationPolicy, got {policy_class!r}.")
    overrides_rollout = policy_class.predict_step is not NavigationPolicy.predict_step
    if policy_class.predict_action is NavigationPolicy.predict_action and not overrides_rollout:
        raise UserError(f"{description} must define predict_action(self, inputs, state).")
    validate_signature(description, policy_class.__init__, ["self", "text", "config", "task", "feature_dim"])
    validate_signature(description, policy_class.encode_instructions, ["self", "token_ids"])
    validate_signature(description, policy_class.predict_action, ["self", "inputs", "state"])
    validate_record_types(f"`extra_records` of {description}", policy_class.extra_records)
    return policy_class


def build_policy(
    config: ModelConfig, task: Task, feature_dim: int, text_directory: Path, pretrained: bool
) -> NavigationPolicy:
    """Build the policy that `config` names.

    Args:
        config: The architecture.
        task: The task that the policy is for.
        feature_dim: The dimension of the widest stored features, before PCA.
        text_directory: The directory of the text encoder's files.
        pretrained: Whether to load the text encoder's weights, which a checkpoint would overwrite.
    """
    policy_class = resolve_policy_class(config)
    text = TextEncoder(text_directory, config, pretrained)
    if config.policy is None:
        return Policy(text, config, task, feature_dim)
    return construct_plugin(config.policy, policy_class, text, config, task, feature_dim)


def list_policy_records(config: ModelConfig, task: Task) -> list[RecordType]:
    """List the record types that the policy of `config` reads at each viewpoint of `task`. This imports its plugins."""
    return resolve_policy_class(config).list_records(config, task)


def needs_word_vectors(config: ModelConfig) -> bool:
    """Return whether calibrating the policy of `config` needs the words embedded by the maps' text encoder."""
    return config.match_words and issubclass(resolve_policy_class(config), Policy)
