"""How an operation is split over the devices of a mesh."""
