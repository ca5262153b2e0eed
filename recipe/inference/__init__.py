"""Use a trained model: recordings -> chunks -> tokens -> words, and the commands on top."""
