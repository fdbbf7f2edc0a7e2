# No companion term
model: {companions: 0}
