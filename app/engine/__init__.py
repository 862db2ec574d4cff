"""The asyncio loop around the scheduler, and the supervisor of the workers."""
