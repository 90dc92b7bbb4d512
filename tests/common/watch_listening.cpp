// Preloaded into a run, this notes the address of every network socket that starts to listen.
// Polling /proc would miss those that close again at once.
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

extern "C" int listen(int socket, int backlog) {
  int result = ((int (*)(int, int))dlsym(RTLD_NEXT, "listen"))(socket, backlog);
  sockaddr_storage storage;
  socklen_t size = sizeof storage;
  auto address = (sockaddr*)&storage;
  char host[NI_MAXHOST];
  if (result == 0 && getsockname(socket, address, &size) == 0 && address->sa_family != AF_UNIX) {
    getnameinfo(address, size, host, sizeof host, nullptr, 0, NI_NUMERICHOST);
    FILE* log = fopen(getenv("LISTENING_LOG"), "a");
    fprintf(log, "%s\n", host);
    fclose(log);
  }
  return result;
}
