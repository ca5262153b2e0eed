# Waveform augmentation.
share: 0.5 # of the utterances are distorted; 0 turns everything here off

# The probability of each distortion, for an utterance that is distorted.
reverberation: 0.05
additive: 0.9
band_limit: 0.03
mu_law: 0.03
noise_only: 0.01 # noise replaces the speech, and the transcript is empty

min_snr_db: 15
max_snr_db: 30

# A directory, or a list of them. They add to the generated noise and reverberation.
recordings: null # such as MUSAN
impulse_responses: null # such as RIRS_NOISES
