#include "sim/schedule.h"

#include <algorithm>

namespace gapless::sim {
namespace {

bool precedes(Point point, const Clock& clock) {
  auto known = clock.find(point.queue);
  return point.tick <= point.queue->observed ||
         (known != clock.end() && point.tick <= known->second);
}

bool overlap(const Access& a, const Access& b) {
  return std::max(a.start, b.start) < std::min(a.start + a.size, b.start + b.size);
}

bool covers(const Access& a, const Access& b) {
  return a.start <= b.start && b.start + b.size <= a.start + a.size;
}

bool reached(Point point) { return !point.queue || point.queue->ran >= point.tick; }

std::string describe(const Access& access) {
  return std::string(access.what) + (access.write ? " writes " : " reads ") +
         std::to_string(access.size) + " bytes";
}

template <class Container, class Test>
void drop(Container& container, Test test) {
  container.erase(std::remove_if(container.begin(), container.end(), test), container.end());
}

}  // namespace

Queue& Schedule::create(int card) {
  queues_.emplace_back().card = card;
  return queues_.back();
}

void Schedule::check(const Access& access, const Clock& clock) {
  drop(log_, [](const Record& record) { return precedes(record.point, {}); });
  for (const auto& [earlier, point] : log_)
    if ((access.write || earlier.write) && overlap(access, earlier) && !precedes(point, clock))
      throw Race("race: " + describe(access) + ", and nothing orders that after " +
                 describe(earlier));
}

Point Schedule::push(Queue& queue, Queue::Operation operation) {
  if (queue.pending.empty()) busy_.push_back(&queue);
  queue.pending.push_back(std::move(operation));
  queue.clock[&queue] = ++queue.issued;
  return {&queue, queue.issued};
}

Point Schedule::issue(Queue& queue, std::initializer_list<Access> accesses,
                      std::function<void()> run) {
  for (const Access& access : accesses) check(access, queue.clock);
  Point point = push(queue, {{}, std::move(run)});
  for (const Access& access : accesses) {
    // Whatever is ordered after this write is also ordered after the accesses that it covers.
    if (access.write)
      drop(log_, [&](const Record& record) { return covers(access, record.access); });
    log_.push_back({access, point});
  }
  return point;
}

void Schedule::wait(Queue& queue, Point point, const Clock& clock) {
  push(queue, {point, nullptr});
  for (auto [other, tick] : clock)
    if (tick > other->observed) queue.clock[other] = std::max(queue.clock[other], tick);
}

void Schedule::host_access(const Access& access) { check(access, {}); }

void Schedule::observe(const Clock& clock) {
  for (auto [queue, tick] : clock) queue->observed = std::max(queue->observed, tick);
}

void Schedule::run_next(Queue& queue) {
  if (auto& run = queue.pending.front().run) run();
  queue.pending.pop_front();
  ++queue.ran;
  if (queue.pending.empty()) drop(busy_, [&](Queue* other) { return other == &queue; });
}

void Schedule::run_some() {
  while (!busy_.empty() && !chance(3)) {
    Queue& queue = *busy_[random_() % busy_.size()];
    if (!queue.held && reached(queue.pending.front().after)) run_next(queue);
  }
}

bool Schedule::run_to(Point point) {
  while (!reached(point)) {
    if (point.queue->held || !run_to(point.queue->pending.front().after)) return false;
    run_next(*point.queue);
  }
  return true;
}

}  // namespace gapless::sim
