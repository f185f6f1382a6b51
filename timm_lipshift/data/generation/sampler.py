"""Sample an unconditional diffusion model in few steps."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...errors import InputError

# A cosine schedule ends in almost no signal. A step from there would magnify the model's error into noise.
_LEAST_LOG_SNR = -5.1


class Sampler:
    """A diffusers `DDPMPipeline`, from the Hub or a folder, run with DPM-Solver++ (Lu et al. 2022).

    `steps` is a count of evenly spaced timesteps, or the timesteps themselves. With `bfloat16` the network
    runs in that type, and the solver still in float32.
    """

    def __init__(
        self,
        source: str,
        steps: int | Sequence[int],
        device: torch.device,
        bfloat16: bool = False,
        compile: bool = False,
    ) -> None:
        try:
            from diffusers import DDPMPipeline, DPMSolverMultistepScheduler
        except ImportError:
            raise InputError("diffusers is not installed: pip install 'timm-lipshift[generate]'") from None
        try:
            pipeline = DDPMPipeline.from_pretrained(Path(source) if Path(source).is_dir() else source)
            config = dict(pipeline.scheduler.config)
            if config.get("beta_schedule") == "squaredcos_cap_v2":
                config["lambda_min_clipped"] = _LEAST_LOG_SNR
            self.scheduler = DPMSolverMultistepScheduler.from_config(config)
        except Exception as error:  # diffusers and the Hub client each raise their own kinds
            raise InputError(f"Cannot load the diffusion model {source}: {error}") from error
        self.unet, self.steps, self.device = pipeline.unet.to(device).eval(), steps, device
        self.bfloat16 = bfloat16
        self._network = torch.compile(self.unet, dynamic=False) if compile else self.unet
        trained_on = self.scheduler.config.num_train_timesteps
        if not isinstance(steps, int) and max(steps) >= trained_on:
            raise InputError(f"The timesteps of {source} end at {trained_on - 1}; got {max(steps)}")
        side = self.unet.config.sample_size
        self.shape = (self.unet.config.in_channels, *((side, side) if isinstance(side, int) else side))
        if self.shape[0] not in (1, 3):
            raise InputError(f"{source} samples {self.shape[0]} channels; only grey or colour pixels will do")

    @torch.no_grad()
    def __call__(self, count: int, seed: int) -> Tensor:
        """Give uint8 NCHW images, on the CPU."""
        x = torch.randn(count, *self.shape, generator=torch.Generator().manual_seed(seed)).to(self.device)
        if isinstance(self.steps, int):
            self.scheduler.set_timesteps(self.steps)
        else:
            self.scheduler.set_timesteps(timesteps=list(self.steps))
        times = self.scheduler.timesteps
        for time, time_there in zip(times, times.to(self.device), strict=True):
            x = x.contiguous(memory_format=torch.channels_last)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
                noise = self._network(x, time_there.clone()).sample
            x = self.scheduler.step(noise.to(x.dtype), time, x).prev_sample
        if not x.isfinite().all():
            raise InputError("The diffusion model gave values that are not finite; try more --steps")
        return ((x.clamp(-1, 1) + 1) * 127.5).round().to("cpu", torch.uint8)
