"""What GRPO and PPO share: rollouts, rewards and the critic."""
