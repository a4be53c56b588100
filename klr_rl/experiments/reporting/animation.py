"""A GIF of one episode."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from PIL import Image

from klr_rl.experiments.evaluation import Predictor, play
from klr_rl.utils.file_io import check_replaceable, open_output

MAX_FRAMES = 500  # A longer episode is cut here: the frames are held in memory.
_MAX_PIXELS = 480


class _FrameRecorder(gym.Wrapper):
    def __init__(self, env: gym.Env, frames: list[Image.Image]) -> None:
        super().__init__(env)
        self._frames = frames

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self._record_frame(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._record_frame(self.env.step(action))

    def _record_frame(self, result: Any) -> Any:
        frame = Image.fromarray(self.render())  # type: ignore[arg-type]
        frame.thumbnail((_MAX_PIXELS, _MAX_PIXELS))
        self._frames.append(frame)
        return result


def save_gif(agent: Predictor, make: Callable[..., gym.Env], path: Path, **options: Any) -> None:
    """Record one episode, with the `options` of `play`. `make` must take `render_mode`."""
    check_replaceable(path)
    with make() as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ValueError(f"{type(env.unwrapped).__name__} draws no frames to make a GIF of")
        milliseconds = max(1000 / env.metadata.get("render_fps", 30), 20)
    frames: list[Image.Image] = []
    try:
        recorder = _FrameRecorder(make(render_mode="rgb_array"), frames)
        play(agent, lambda: recorder, 1, max_steps=MAX_FRAMES, **options)
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(str(error)) from None
    with open_output(path) as stream:
        frames[0].save(
            stream, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0
        )
