// The kernel gradient by Winograd's method.
//
// Terms are the products' rows, and tiles their steps (multiply.h); the output's gradient is
// transformed in place of the weights. A task sums one block of channels over a slice of the
// bundles, in the transformed domain, and transforms back once. Its loops go bundle, panel, point.
#include "conv/algorithms.h"
#include "conv/slices.h"
#include "conv/winograd_fetches.h"
#include "conv/winograd_layout.h"

namespace layerkit::conv {
namespace {

// Each block transforms its own channels of both operands. Larger ones would repeat less of that,
// but their inputs would leave the second-level cache.
constexpr Index kBlockInputs = 32, kBlockOutputs = 128;
// Enough tiles in a slice to repay transforming its sums back.
constexpr Index kLeastSliceRows = 128;

}  // namespace

void winograd_kernel_grad(const Workers& workers, const Operands& operands, const Tiling& tiling) {
  const Channels& channels = operands.channels;
  const Scheme& scheme = *tiling.scheme;
  auto blocks = cut_channels(channels, kBlockInputs, kBlockOutputs);
  const Slices slices(
      operands, tiling.phase, blocks.size(),
      std::min(tiling.bundles(), tiling.piles * tiling.stack.outputs / kLeastSliceRows));
  // Unlike the slices, the blocks change no sum, so they may shrink to feed many threads.
  if (slices.count * Index(blocks.size()) < workers.count())
    blocks = cut_channels(channels, kLineFloats, kLineFloats);
  std::vector<std::vector<Block>> panel_lists;
  Index most_inputs = 0, most_panels = 0, widest = 0;
  for (const Block& block : blocks) {
    const auto& panels = panel_lists.emplace_back(panels_of(block, channels));
    most_inputs = std::max(most_inputs, block.inputs.size());
    most_panels = std::max<Index>(most_panels, panels.size());
    for (const Block& panel : panels) widest = std::max(widest, count_vectors(panel) * kLanes);
  }
  const Index block_count = blocks.size();

  const Index tasks = slices.count * block_count, threads = workers.count(tasks);
  const Inputs inputs(tiling, most_inputs, threads);
  const Index most_rows = count_terms(tiling, most_inputs) + kRowSlack;
  const Index sum_pitch = point_pitch(most_rows * widest), panel_pitch = scheme.size() * sum_pitch;
  const Index gradient_pitch = point_pitch(tiling.most_rows() * widest);
  const Scratch sums(most_panels * panel_pitch, threads);
  const Scratch gradients(scheme.size() * gradient_pitch, threads);
  const Scratch<Index> row_lists(most_rows, threads), step_lists(tiling.most_rows(), threads);
  const Scratch<Patch> patch_lists(tiling.most_rows(), threads);
  const Fetches fetches(tiling, operands, threads);
  workers.parallel_for(tasks, [&](Index task, Index worker) {
    const Block& block = blocks[task % block_count];
    const auto& panels = panel_lists[task % block_count];
    const Index slice = task / block_count, terms = count_terms(tiling, block.inputs.size());
    Index *rows = row_lists.part(worker), *steps = step_lists.part(worker);
    inputs.list_terms(block.inputs.size(), rows);
    pad_rows(rows, terms);
    const Pairs pairs = block.inputs.size() % 2 == 0 ? Pairs::kOfRows : Pairs::kNone;

    const Range own = part_of(tiling.bundles(), slices.count, slice);
    for (Index index = own.first; index < own.end; ++index) {
      const Bundle bundle = tiling.bundle(index);
      inputs.transform(operands.input, bundle, block.inputs, worker);
      inputs.list_tiles(bundle, steps);
      list_output_patches(tiling, bundle, patch_lists.part(worker));
      float* panel_sums = sums.part(worker);
      for (const Block& panel : panels) {
        const Index vectors = count_vectors(panel);
        for (Index tile = 0; tile < bundle.rows(); ++tile) {
          scheme.from_output(operands.output + panel.outputs.first, patch_lists.part(worker)[tile],
                             panel.outputs.size(), gradients.part(worker) + tile * vectors * kLanes,
                             gradient_pitch);
        }
        const Bundle following = tiling.bundle(index + 1);
        const Bundle* next = index + 1 < own.end ? &following : nullptr;
        const Index number = &panel - panels.data(), count = panels.size();
        Lookahead lookahead =
            fetches.plan(number + 1 < count ? &bundle : next, panels[(number + 1) % count].outputs,
                         next, block.inputs, number, count, worker);
        lookahead.spread_over(scheme.size() * ceil_div(terms, tile_rows(vectors)));
        for (Index point = 0; point < scheme.size(); ++point) {
          multiply_into({inputs.at_point(point, worker), rows, terms, steps, bundle.rows(),
                         gradients.part(worker) + point * gradient_pitch, &lookahead, pairs},
                        vectors, panel_sums + point * sum_pitch, index > own.first);
        }
        // This panel is complete, and still in the cache.
        for (Index tap = 0; index + 1 == own.end && tap < tiling.stack.taps; ++tap) {
          for_each_weight(tiling, channels, panel, tap, [&](Index at, const TapPatch& patch) {
            scheme.to_weights(panel_sums + at, sum_pitch, slices.weights(slice), patch);
          });
        }
        panel_sums += panel_pitch;
      }
    }
  });
  slices.add_up(workers);
}

}  // namespace layerkit::conv
