"""A worker process: it loads the model, runs the engine, and answers the gateway."""
