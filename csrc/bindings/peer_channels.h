// The channels of this process, which Python knows by number.
#pragma once

#include <list>

#include "kernels/peer/peer.h"
#include "ops/registration.h"

namespace pmd {

// One Dispatcher's use of a channel, which several may share.
struct PeerUser {
  std::shared_ptr<PeerChannel> channel;
  int64_t timeout_ns = 0;
  int max_blocks = 0;
  int64_t max_results = kUnset;
  std::list<std::weak_ptr<void>> results;
};

std::shared_ptr<PeerUser> FindUser(int64_t number);

// Raises if the channel has stopped.
void RequireWorking(const PeerChannel& channel);

// Calls body(ctx) on the channel's GPU and the current stream, after the channel's earlier rounds.
template <typename Body>
void RunRound(const Device& device, const PeerUser& user, Body body) {
  device.Run([&](auto ctx) {
    if constexpr (std::is_same_v<decltype(ctx), CudaContext>) {
      if (ctx.device == user.channel->device()) {
        ctx.max_blocks = user.max_blocks;
        user.channel->BeginRound(ctx);
        body(ctx);
        return user.channel->EndRound(ctx);
      }
    }
    RaiseValueError(Text("the rows are not on GPU ", user.channel->device(),
                         ", where the Dispatcher was made"));
  });
}

}  // namespace pmd
