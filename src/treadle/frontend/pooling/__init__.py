"""Makes the requests of a model that embeds, classifies or scores."""
