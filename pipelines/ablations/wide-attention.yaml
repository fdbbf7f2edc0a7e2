# Attention at the full width, as in the paper
model: {attention_width: null}
