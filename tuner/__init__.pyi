from .tuning.tune import tune as tune
