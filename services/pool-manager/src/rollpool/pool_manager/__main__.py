from rollpool.pool_manager.command import command

command()
