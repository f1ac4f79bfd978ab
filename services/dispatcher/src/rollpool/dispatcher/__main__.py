from rollpool.dispatcher.command import command

command()
