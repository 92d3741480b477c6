#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int asked(const char *what) {
    const char *value = getenv("MISCHIEF");
    return value && !strcmp(value, what);
}

/* Appends this process's id and $WATCHED to $WITNESS, then misbehaves as asked. */
void *RegisterCustomOps(void *options, const void *api) {
    if (getenv("WITNESS")) {
        FILE *file = fopen(getenv("WITNESS"), "a");
        fprintf(file, "%d %s\n", getpid(), getenv("WATCHED") ? getenv("WATCHED") : "unset");
        fclose(file);
    }
    if (asked("flood"))
        for (int line = 0; line < 500000; line++) printf("{\"noise\": \"%0100d\"}\n", line);
    fflush(stdout);
    fputs("the last words\n", stderr);
    if (asked("crash")) raise(SIGSEGV);
    if (asked("memory")) raise(SIGKILL);
    if (asked("hang")) sleep(120);
    return NULL;
}
