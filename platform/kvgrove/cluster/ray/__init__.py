"""Workers as Ray actors, which several gateways share. Import it only with --ray-address."""
