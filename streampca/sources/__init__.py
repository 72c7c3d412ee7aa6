"""Where rows come from: one module a format behind `Source`, and views over sources."""
