# The run's folder has the group of the job's owner, who can then write and delete in it too.
umask 002
exec rollmesh "$@"
