// Stops a compiled program with a message. Only a branch that has found bad values calls it.
//
// A Python callback could do the same, but JAX keeps no program with one in its persistent cache.
#include <stdexcept>
#include <string>

#include "kernel.h"

namespace layerkit::checks {
namespace {

// The one input is the integer at fault, which takes the place of "{}" in the message.
void check(const Call& call) {
  std::string message = call.options.text("message");
  if (const size_t place = message.find("{}"); place != std::string::npos) {
    message.replace(place, 2, std::to_string(*call.inputs[0].as<int32_t>()));
  }
  throw std::invalid_argument(message);
}

LAYERKIT_KERNEL(check, {"message"});

}  // namespace
}  // namespace layerkit::checks
