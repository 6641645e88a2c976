#include <exception>
#include <new>

#include "cli/commands.h"
#include "cli/terminal.h"

int main(int count, char** words) {
  using namespace fusemm::cli;
  try {
    if (const auto arguments = parse_arguments(count, words)) arguments->command(*arguments);
    return 0;
  } catch (const std::bad_alloc&) {
    complain("out of host memory");
  } catch (const std::exception& error) {
    complain(error.what());
  }
  return 1;
}
