from pipeline.ranks.cluster import together as together
