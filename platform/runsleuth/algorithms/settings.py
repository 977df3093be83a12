"""Groups RLlib's settings by the component that reads them. A config's `READS` is a union of these groups.

A setting is named by its attribute without any leading underscore, a callback's hook by `callbacks_<hook>`, and a key
of our modules' `model_config` by `model_config.<key>`.
"""

from runsleuth.schema.experiment import MODULE_KEYS
from runsleuth.schema.fields import Section

Names = frozenset[str]


def names(words: str, prefix: str = "") -> Names:
    """Split `words` at whitespace, and put the prefix before each."""
    return frozenset(prefix + word for word in words.split())


def keys_of(training: type[Section]) -> Names:
    """Return the settings that the keys of an experiment's `training` become."""
    return frozenset(training.model_fields.keys() - MODULE_KEYS)


def hooks(words: str) -> Names:
    """Return the settings that stand for these hooks of a callback."""
    return names(words, prefix="callbacks_")


def model_keys(words: str) -> Names:
    """Return the settings that stand for these keys of `model_config`."""
    return names(words, prefix="model_config.")


_BOOKKEEPING = names(
    """algo_class is_frozen is_atari prior_exploration_config per_module_overrides validate_config stats_cls_lookup
    refuses_ignored_settings runner_options"""
)
_ANY_RUNNER = hooks("on_env_runners_recreated") | names(
    """seed env_runner_cls callbacks_class model_config rl_module_spec num_cpus_per_env_runner
    custom_resources_per_env_runner validate_env_runners_after_construction restart_failed_env_runners
    ignore_env_runner_failures max_num_env_runner_restarts env_runner_health_probe_timeout_s
    env_runner_restore_timeout_s"""
)
_DRIVER = names(
    """placement_strategy num_cpus_for_main_process custom_resources_for_main_process log_level log_sys_usage
    min_time_s_per_iteration min_train_timesteps_per_iteration min_sample_timesteps_per_iteration
    num_consecutive_env_runner_failures_tolerance use_msgpack_checkpoints evaluation_interval
    custom_evaluation_function"""
) | hooks(
    "on_algorithm_init on_train_result on_checkpoint_loaded on_evaluate_start on_evaluate_end on_workers_recreated"
)
_ANY_LEARNER = names(
    """learner_class learner_config_dict lr num_learners num_cpus_per_learner num_gpus_per_learner
    custom_resources_per_learner local_gpu_idx"""
)
_ENVS = hooks("on_environment_created") | names("env env_config num_envs_per_env_runner create_env_on_local_worker")
_EVALUATION_EPISODES = names(
    """evaluation_config evaluation_num_env_runners evaluation_duration evaluation_duration_unit
    evaluation_sample_timeout_s evaluation_parallel_to_training evaluation_force_reset_envs_before_iteration
    evaluation_auto_duration_min_env_steps_per_sample evaluation_auto_duration_max_env_steps_per_sample
    evaluation_unhealthy_workers_timeout_s evaluation_error_after_n_consecutive_skips"""
)

ANY_ALGORITHM = _BOOKKEEPING | _DRIVER | _ANY_RUNNER | _ANY_LEARNER | model_keys("hidden")
WITH_ENV = (
    ANY_ALGORITHM
    | _ENVS
    | _EVALUATION_EPISODES
    | names("num_env_runners gamma torch_ddp_kwargs")
    | model_keys("activation encoder initialization observation critic_only env_observation_space")
    | model_keys("separate_images stacked_images square_images")
)
POLICY_MODULE = model_keys("module log_std_init")

# RLlib's own runner has episodes and connectors, and its own learner has an update with many options.
STOCK_RUNNER = names(
    """env_to_module_connector module_to_env_connector add_default_connectors_to_env_to_module_pipeline
    add_default_connectors_to_module_to_env_pipeline merge_env_runner_states broadcast_env_runner_states
    sync_filters_on_rollout_workers_timeout_s episodes_to_numpy episode_lookback_horizon explore
    metrics_num_episodes_for_smoothing restart_failed_sub_environments num_gpus_per_env_runner create_local_env_runner
    rollout_fragment_length batch_mode"""
) | hooks("on_episode_created on_episode_start on_episode_step on_episode_end on_sample_end")
STOCK_LEARNER = names(
    """learner_connector add_default_connectors_to_learner_pipeline shuffle_batch_per_epoch grad_clip_by log_gradients
    use_kl_loss kl_coeff kl_target never_skip_update policies_to_train algorithm_config_overrides_per_module
    torch_skip_nan_gradients torch_grad_scaler_class torch_lr_scheduler_classes torch_compile_learner
    torch_compile_learner_what_to_compile torch_compile_learner_dynamo_backend torch_compile_learner_dynamo_mode
    dont_auto_sync_env_runner_states train_batch_size minibatch_size num_epochs"""
)
EVALUATION_RUNNER = _BOOKKEEPING | _ANY_RUNNER | _ENVS | STOCK_RUNNER  # what `evaluation_config` may override
