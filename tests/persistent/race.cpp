// Threads that send requests while the stand-in comes and goes, for ThreadSanitizer to watch.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "mailbox/stand_in.h"
#include "mailbox/waiting.h"

using namespace gapless;

namespace {

constexpr Word words = 8, bytes = words * sizeof(Word), slots = 4, depth = 3, stride = 256;
constexpr Word inbox_offset = 256, count_offset = 512, senders = 3, each = 3000;
constexpr Word first = (Word(1) << 30) - 100;  // so that the tags wrap

int step(char* inbox, char* outbox, char* memory, Word) {
  for (Word i = 0; i < words; ++i)
    reinterpret_cast<Word*>(outbox)[i] = ~reinterpret_cast<Word*>(inbox)[i];
  ++*reinterpret_cast<Word*>(memory + count_offset);
  return 0;
}

template <class Ready>
void wait(Mailbox& mailbox, Ready ready) {
  wait_on(mailbox, Backoff(1e-3), INFINITY, ready);
}

Word post(Mailbox& mailbox, Verb verb, char* const* inputs) {
  std::optional<Word> sequence;
  wait(mailbox, [&] { return (sequence = mailbox.post(verb, inputs)).has_value(); });
  return *sequence;
}

void take(Mailbox& mailbox, Word sequence, char* const* outputs) {
  wait(mailbox, [&] { return mailbox.take(sequence, outputs) != Mailbox::Outcome::open; });
}

// Keeps more answers unread than the ring holds, and forgets some. Returns the wrong words.
Word send(Mailbox& mailbox, Word base) {
  Word message[words], wrong = 0;
  char* pointer = reinterpret_cast<char*>(message);
  std::deque<std::pair<Word, Word>> open;
  for (Word value = base; value < base + each; ++value) {
    std::fill_n(message, words, value);
    const Word sequence = post(mailbox, Verb::step, &pointer);
    if (value % 7 == 0)
      mailbox.forget(sequence);
    else
      open.emplace_back(sequence, value);
    for (; open.size() > value % 9; open.pop_front()) {
      take(mailbox, open.front().first, &pointer);
      wrong += words - std::count(message, message + words, ~open.front().second);
    }
  }
  return wrong;
}

void dismiss(Mailbox& mailbox) {
  bool asked = false;
  wait(mailbox, [&] { return mailbox.dismiss(asked); });
}

void run(bool tagged) {
  std::vector<protocol::Cell> mapped(1024), memory(64);
  char* const shared = reinterpret_cast<char*>(mapped.data());
  char* const own = reinterpret_cast<char*>(memory.data());
  const Ring requests{256, stride, slots, bytes, tagged};
  const Ring answers{256 + stride * slots, stride, slots, bytes, tagged};
  Mailbox mailbox(
      shared, {requests, {{0, bytes}}}, {answers, {{0, bytes}}}, depth, first, 60,
      stand_in(step, requests, answers, {shared, own, 0, 0, 100'000}, inbox_offset, 1e-4));

  std::atomic<Word> wrong{0};
  std::vector<std::thread> threads;
  for (Word i = 1; i <= senders; ++i)
    threads.emplace_back([&, i] { wrong += send(mailbox, i << 40); });
  protocol::Cell count{};
  auto read_count = [&] {
    const Word list[] = {1, Word(&count), Word(own + count_offset), sizeof count};
    std::copy_n(list, 4, reinterpret_cast<Word*>(shared + protocol::copies_offset));
    take(mailbox, post(mailbox, Verb::copy, nullptr), nullptr);
  };
  for (int i = 0; i < 50; ++i) {
    read_count();
    mailbox.bar();
    dismiss(mailbox);
    mailbox.unbar();
  }
  for (auto& thread : threads) thread.join();
  read_count();
  dismiss(mailbox);
  std::printf("%llu steps, %llu wrong\n", count.low, wrong.load());
}

}  // namespace

int main() {
  run(true);
  run(false);
}
