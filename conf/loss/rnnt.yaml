_target_: recipe.heads.RNNTHead
joint_dim: ${encoder.dim}
context: 2 # tokens that the predictor sees
predictor_dropout: 0.1
ctc_weight: 0.3 # of the auxiliary CTC loss; 0 leaves it out
max_symbols_per_frame: 5 # in search
