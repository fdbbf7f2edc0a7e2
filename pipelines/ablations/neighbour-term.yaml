# The neighbour term as well
model: {neighbours: 32}
