time_stretch: 0.1
frequency_warp: 0.1
frequency_masks: 2
frequency_mask_mels: 7
time_masks_per_100_frames: 1.5
time_mask_frames: 12
