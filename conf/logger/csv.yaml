# metrics.csv is always written; this group adds loggers beside it.
{}
