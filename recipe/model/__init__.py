"""From waveforms to encoded frames. Imports neither Lightning nor Hydra."""
