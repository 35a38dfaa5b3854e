"""Noticing that rewards teach nothing, because completions that are compared with each other score the same."""

from common.console import notice
from common.rl.rollouts import Rollout

_ENOUGH_COMPLETIONS = 256  # in a row without any difference, which is then hardly chance


class Stall:
    def __init__(self, group_size: int | None) -> None:
        self.group_size = group_size  # None: all of a rollout is one group
        self.completions = 0  # since the rewards in a group last differed
        self.has_learnt = self.has_warned = False

    def watch(self, rollout: Rollout, is_last: bool) -> float:
        """Returns the fraction of groups whose rewards are all equal."""
        groups = rollout.rewards.view(-1, self.group_size or len(rollout.rewards))
        are_equal = (groups == groups[:, :1]).all(dim=1)
        self.completions = self.completions + groups.numel() if are_equal.all() else 0
        if not self.completions:
            self.has_learnt = True
        is_stalled = self.completions >= _ENOUGH_COMPLETIONS or (is_last and not self.has_learnt)
        if is_stalled and not self.has_warned:
            self.has_warned = True
            problem = f"the rewards of the last {self.completions:,} completions teach nothing, as none beat another"
            notice(f"warning: {problem}. {self._cause(rollout)}. --preview=2 shows some completions")
        return are_equal.float().mean().item()

    def _cause(self, rollout: Rollout) -> str:
        cfg, texts = rollout.cfg, [completion.text for completion in rollout.completions]
        if not any(completion.stopped for completion in rollout.completions):
            limits = "max_new_tokens, max_turns or seq_len" if cfg.tools else "max_new_tokens"
            return f"All were cut off (max_new_tokens={cfg.max_new_tokens}), so raise {limits}"
        size = self.group_size or len(texts)
        if all(len(set(texts[i : i + size])) == 1 for i in range(0, len(texts), size)):
            return "The model writes the same each time. Unless it has mastered the task, raise temperature"
        if len(rollout.rewards.unique()) > 1:
            return "The reward depends only on the prompt. Check that it reads the completion"
        return (
            f"Every reward was {rollout.rewards[0]:g}, so the task is too hard or too easy, or the reward is faulty. "
            "For a hard task, start with sft.py, or reward partial success"
        )
