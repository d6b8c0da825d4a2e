"""An autoregressive checkpoint gains a diffusion denoiser."""
