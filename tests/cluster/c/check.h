/* What the C test programs share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <xce.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition,         \
                    xce_last_error());                                                             \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

#define OK(call) CHECK((call) == XCE_OK)
