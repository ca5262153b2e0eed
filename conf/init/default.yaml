# GradInit's settings. It runs only with +gradinit=true.
iterations: 100
scale_lr: 0.02
lr: null # of the trial step; null: from optim.lr
gamma: null # the bound on the gradient's norm; null: half of the first norm
batch_share: 0.5 # of a training batch: the second derivative needs more memory
