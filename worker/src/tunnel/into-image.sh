# Runs an SSH client's shell or command in the job's image. The argument is the host's xcectl.
# Copies are left to the host's programs, which an image may lack, and whose files outlast a container.
case $SSH_ORIGINAL_COMMAND in
    '') exec "$1" shell --host "$XCE_HOST" ;;
    'rsync --server '* | 'scp '*) exec /bin/sh -c "$SSH_ORIGINAL_COMMAND" ;;
    internal-sftp*) PATH=/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh exec sftp-server ;;
    *) exec "$1" shell --host "$XCE_HOST" -- /bin/sh -c "$SSH_ORIGINAL_COMMAND" ;;
esac
