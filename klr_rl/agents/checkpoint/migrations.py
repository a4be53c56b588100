"""Upgrades of a saved tree from each released format version to the next."""

import math
import re
from typing import Any

# The keys of format 1 that format 2 renamed, by the path of their mapping. Parents come first.
_BUFFER_KEYS = {"": "added:added_count", "transitions": "ended:dones"}
_AGENT_KEYS = {
    "": "normaliser:vec_normalize",
    "state": "scale:value_normalizer weights:temperatures "
    "unfinished:resume_state novelty:count_exploration exploration:exploration_noise "
    "disagreement:relative_critic_difference",
    "state/counters": "steps_done:lifetime_steps refreshes:mm_iteration_count",
    "state/value_normalizer": "updates:update_count",
    "state/temperatures": "spread:advantage_std divergence:reference_kl error:kl_error",
    "state/resume_state": "owed:pending_update_count unobserved:steps_since_moment_update "
    "wild:excluded_fraction",
    "state/collector": "seen:observations raw:raw_observations last:last_observations",
    "state/count_exploration": "tries:visit_counts appeal:bonus_values",
    "state/exploration_noise": "is_searching:use_correlated_noise "
    "has_aim:has_value_signal contrast:value_std_ratio",
}
_MODULE_PREFIXES = {
    r"^slow_critic\.": "target_critic.",
    r"^averaged_critic\.": "ema_critic.",
    r"^frozen_actor\.": "previous_actor.",
    r"^gain\.averaged\.": "gain.ema_network.",
    r"^(\w*|gain\.|policy\.encoder\.)optimiser\.": r"\1optimizer.",
    r"^gain\.": "advantage.",
    r"^policy\.actor\.": "policy.network.",
    r"^policy\.encoder\.registered\.": "policy.encoder.submodules.",
}
# The hyperparameters with which a policy computes what it did in format 1.
_FORMAT_1_POLICY = {
    "use_factored_actions": False,
    "max_joint_actions": 65_536,
}


def migrate_tree(tree: Any, kind: str, version: int) -> Any:
    """`tree`, changed in place to the present format."""
    if version < 2 and kind == "replay buffer":
        _rename_keys(tree, _BUFFER_KEYS)
    if version < 2 and kind == "agent":
        _migrate_agent_to_v2(tree)
    return tree


def _migrate_agent_to_v2(tree: Any) -> None:
    state, settings = tree["state"], tree["settings"]
    if tree["agent"] == "KLPO" and (rollout := state.get("unfinished")):
        _rename_keys(rollout, {"": "ended:dones"})
        state["unfinished"] = {"rollout": rollout}
    if tree["agent"] == "KLQ":
        state.get("unfinished", {}).pop("actions", None)  # The last ones, for action repeats.
    state["risk_scheduler"] = _migrate_risk_weight_to_v2(state.pop("governor"))
    _rename_keys(tree, _AGENT_KEYS)
    _rename_keys(tree["replay_buffer"], _BUFFER_KEYS)
    state["networks"] = {_rename_module(key): x for key, x in state["networks"].items()}
    _add_deviations(state["networks"])
    state.setdefault("allowed_actions", None)
    state["value_normalizer"]["max_reward"] = math.inf  # Its rewards were not recorded.
    if tree["agent"] == "KLAC":
        hyperparameters = {"critic_activation": state.pop("units", "Squareplus")}
        del state["exploration_noise"]["blur"]  # An adaptive floor on the noise.
        hyperparameters |= {"max_narrow_inputs": math.inf, "variance_exponent": 0.0}
        hyperparameters["use_rms_norm"] = True
    else:  # Their values include the KL term, with "auto" too.
        hyperparameters = {"use_unregularized_critic": False}
    settings["hyperparameters"] = {"table": hyperparameters}
    if tree["agent"] == "KLPO":  # It was ignored.
        settings["refresh_interval"] = None
    else:
        state["skipped_update_count"] = state["logged_update_count"] = 0
    settings.setdefault("hyperparameters", {"table": {}})["table"] |= _FORMAT_1_POLICY
    baseline = settings.get("baseline")
    while baseline and baseline.get("kind") == "klr_rl":
        _migrate_baseline_to_v2(baseline)
        baseline = baseline["baseline"]


def _migrate_risk_weight_to_v2(saved: Any) -> dict[str, float]:
    """Format 1 capped the weight by statistics of the critic's error. The capped weight is kept."""
    cap = saved["resolution"] / (2 * saved["doubt"]) if saved["doubt"] else math.inf
    return {
        "target_lambda_s": saved["asked"],
        "scheduled_magnitude": min(saved["size"], cap),
        "max_exponent": saved["ceiling"],
        "model_fraction": 0.0,
        "model_disagreement": 0.0,
        "noise_fraction": 1.0,
    }


def _migrate_baseline_to_v2(baseline: Any) -> None:
    weights, keywords = baseline["weights"].items(), baseline["keywords"]["table"]
    baseline["weights"] = {_rename_module(f"policy.{k}").partition(".")[2]: x for k, x in weights}
    _add_deviations(baseline["weights"])
    baseline["allowed_actions"], keywords["hyperparameters"] = None, {"table": _FORMAT_1_POLICY}
    space, policy_kwargs = baseline["spaces"][0], keywords["policy_kwargs"]["table"]
    subspaces = [subspace for _, subspace in space.get("Dict", [(None, space)])]
    if keywords["q_heads"] and not any("Box" in subspace for subspace in subspaces):
        policy_kwargs["activation_fn"] = policy_kwargs.get("activation_fn") or "Squareplus"


def _add_deviations(weights: dict[str, Any]) -> None:
    """Format 1 has no absolute deviations. These leave every feature's scale as it was."""
    for key, moments in list(weights.items()):
        if match := re.fullmatch(r"(.*encoder\.submodules\.\d+\.)_extra_state", key):
            weights[f"{match[1]}deviations"] = (moments[0] * moments[2].clip(min=0)).sqrt()
            weights[f"{match[1]}outlier_counts"] = moments.new_zeros(moments.shape[1:])


def _rename_keys(tree: Any, renames: dict[str, str]) -> None:
    for path, pairs in renames.items():
        node = tree or {}
        for key in filter(None, path.split("/")):
            node = node.get(key) or {}
        for old, new in (pair.split(":") for pair in pairs.split()):
            if old in node:
                node[new] = node.pop(old)


def _rename_module(key: str) -> str:
    for pattern, replacement in _MODULE_PREFIXES.items():
        key = re.sub(pattern, replacement, key)
    return key
