"""Any other causal model, through transformers' own code."""
