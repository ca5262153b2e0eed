sample_rate: 16000
mels: 40
window_ms: 25
hop_ms: 10
front_end: standard # or nemo: pre-emphasis, Slaney mels and per-bin normalisation
