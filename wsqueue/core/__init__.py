"""What every part builds on: the lifecycle of services, deadlines, argument checks, forks and waiting."""
