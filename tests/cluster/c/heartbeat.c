/* Gives heartbeats, and nothing else, for three seconds. */
#define _POSIX_C_SOURCE 200809L
#include <time.h>

#include <xce.h>

int main(void) {
    const struct timespec pause = {0, 50000000};
    for (int beat = 0; beat < 60; beat++) {
        if (xce_heartbeat() != XCE_OK) {
            return 1;
        }
        nanosleep(&pause, NULL);
    }
    return 0;
}
