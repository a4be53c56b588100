"""Report a run's progress to TensorBoard and to a progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HumanOutputFormat, Logger, TensorBoardOutputFormat
from torch.utils.tensorboard import SummaryWriter

OnProgress = Callable[[int], None]
"""Takes the steps done so far."""


def learn_with_logging(
    agent: Any,
    steps: int,
    logs: Path | None,
    on_progress: OnProgress | None,
    *callbacks: BaseCallback,
) -> None:
    """Train up to a total of `steps`, with TensorBoard's files directly in `logs`."""
    progress = [_ProgressCallback(on_progress)] if on_progress else []
    with _log_to_directory(logs, agent) if logs else nullcontext():
        remaining = max(steps - agent.num_timesteps, 0)
        agent.learn(remaining, [*progress, *callbacks], reset_num_timesteps=False)


class _ProgressCallback(BaseCallback):
    def __init__(self, on_progress: OnProgress) -> None:
        super().__init__()
        self.on_progress = on_progress

    def _on_step(self) -> bool:
        if self.n_calls % 100 == 1:
            self.on_progress(self.num_timesteps)
        return True

    def _on_training_end(self) -> None:
        self.on_progress(self.model.num_timesteps)


class _ResumedTensorBoard(TensorBoardOutputFormat):
    """Continues a TensorBoard run, and hides what a killed process logged past `steps`."""

    def __init__(self, directory: Path, steps: int) -> None:
        self.writer, self._is_closed = SummaryWriter(str(directory), purge_step=steps + 1), False

    def write(self, *arguments: Any, **keywords: Any) -> None:
        with self._name_log_in_errors():
            super().write(*arguments, **keywords)

    def close(self) -> None:
        with self._name_log_in_errors():
            super().close()

    @contextmanager
    def _name_log_in_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot write {self.writer.log_dir}: {error.strerror}"
            raise OSError(error.errno, message) from error


@contextmanager
def _log_to_directory(directory: Path, agent: Any) -> Iterator[None]:
    tensorboard = _ResumedTensorBoard(directory, agent.num_timesteps)
    terminal = [HumanOutputFormat(sys.stderr)] if agent.verbose else []
    agent.set_logger(Logger(str(directory), [tensorboard, *terminal]))
    try:
        yield
    finally:
        tensorboard.close()
