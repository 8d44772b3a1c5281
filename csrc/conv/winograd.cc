// Winograd's method: up to four times fewer multiplications than the direct one.
//
// A task transforms the inputs of one bundle of tiles (tiling.h). Then, for each panel of output
// channels, it runs one product (multiply.h) for each point of the tile and transforms the sums
// back. A bundle is small enough that all of this stays in the second-level cache, and the
// transformed weights stream past it in the order in which they are stored.
#include "conv/algorithms.h"
#include "conv/winograd_fetches.h"
#include "conv/winograd_layout.h"

namespace layerkit::conv {
namespace {

constexpr Index kFewBundles = 2, kLeastBundleRows = 24;

// Runs of bundles for each task: long ones, which can fetch ahead, and then ever shorter ones,
// which let the threads finish together.
std::vector<Range> shrinking_runs(Index bundles, Index workers) {
  std::vector<Range> runs;
  for (Index first = 0; first < bundles; first = runs.back().end) {
    runs.push_back({first, first + ceil_div(bundles - first, 2 * workers)});
  }
  return runs;
}

// Rows of a bundle that share the stacked taps which reach the input.
struct Band {
  Range rows, taps;
};

// Skipping the padding saves a sixth of the work on four planes. It pays only where planes are
// whole register tiles.
Index list_bands(const Tiling& tiling, const Bundle& bundle, Band* bands) {
  const Line& stack = tiling.stack;
  const Index piles = bundle.piles.size();
  bands[0] = {{0, bundle.rows()}, {0, stack.taps}};
  if (piles % tile_rows(2) != 0) return 1;
  Index count = 0;
  for (Index plane = 0; plane < bundle.planes.size(); ++plane) {
    const Index origin = stack.origin + (bundle.planes.first + plane) * stack.stride;
    const Range taps = inside(origin, stack.dilation, stack.taps, stack.input_size);
    if (count == 0 || taps.first != bands[count - 1].taps.first ||
        taps.end != bands[count - 1].taps.end) {
      bands[count++] = {{plane * piles, 0}, taps};
    }
    bands[count - 1].rows.end = (plane + 1) * piles;
  }
  return count;
}

}  // namespace

void winograd_correlate(const Workers& workers, const Operands& operands, Tiling tiling) {
  // No sum depends on how the tiles are bundled, so the bundles may shrink to feed many threads.
  while (tiling.bundles() > kFewBundles && tiling.bundles() < workers.count() &&
         tiling.most_rows() * 3 / 4 >= kLeastBundleRows) {
    tiling.limit_rows(tiling.most_rows() * 3 / 4);
  }
  const Channels& channels = operands.channels;
  const Scheme& scheme = *tiling.scheme;
  std::vector<Block> panels;
  Index widest = 0;
  for (const Block& group : cut_channels(channels, channels.inputs, channels.outputs)) {
    for (const Block& panel : panels_of(group, channels)) {
      panels.push_back(panel);
      widest = std::max(widest, count_vectors(panel) * kLanes);
    }
  }
  const Index panel_total = panels.size(), group_panels = panel_total / channels.groups;
  const Index terms = count_terms(tiling, channels.inputs),
              terms_per_tap = terms / tiling.stack.taps;

  // Few bundles make few tasks, so their panels are shared out too. Weights that serve so few rows
  // are transformed where they are used, and never leave the cache.
  const Index bundles = tiling.bundles();
  const Index shares =
      std::min(ceil_div(2 * workers.count(), bundles * channels.groups), group_panels);
  const auto runs = shrinking_runs(bundles, workers.count());
  const Index tasks = runs.size() * channels.groups * shares, threads = workers.count(tasks);
  const bool weights_are_local = bundles <= kFewBundles;
  const Index weight_pitch = point_pitch(terms * widest);
  const Scratch weights(scheme.size() * weight_pitch, weights_are_local ? threads : panel_total);
  const auto transform_weights = [&](Index panel, Index tap, float* to) {
    for_each_weight(tiling, channels, panels[panel], tap, [&](Index at, const TapPatch& patch) {
      scheme.from_weights(operands.weights, patch, to + at, weight_pitch);
    });
  };
  if (!weights_are_local) {
    workers.parallel_for(panel_total * tiling.stack.taps, [&](Index task, Index) {
      const Index panel = task / tiling.stack.taps;
      transform_weights(panel, task % tiling.stack.taps, weights.part(panel));
    });
  }

  const Inputs inputs(tiling, channels.inputs, threads);
  std::vector<Index> steps(terms);
  inputs.list_terms(channels.inputs, steps.data());
  const Pairs pairs = channels.inputs % 2 == 0 ? Pairs::kOfSteps : Pairs::kNone;
  const Index most_rows = tiling.most_rows() + kRowSlack,
              sum_pitch = point_pitch(most_rows * widest);
  const Scratch sums(scheme.size() * sum_pitch, threads);
  const Scratch<Index> row_lists(most_rows, threads);
  const Scratch<Patch> patch_lists(most_rows, threads);
  const Scratch<Band> band_lists(tiling.most_planes, threads);
  const Fetches fetches(tiling, operands, threads);
  const auto run_bundle = [&](Index task, const Bundle& bundle, const Bundle* next, Index worker) {
    const Index first_panel = task / shares % channels.groups * group_panels;
    Index* rows = row_lists.part(worker);
    inputs.transform(operands.input, bundle, panels[first_panel].inputs, worker);
    inputs.list_tiles(bundle, rows);
    pad_rows(rows, bundle.rows());
    list_output_patches(tiling, bundle, patch_lists.part(worker));
    const Index bands = list_bands(tiling, bundle, band_lists.part(worker));

    const Range own = part_of(group_panels, shares, task % shares);
    for (Index panel = first_panel + own.first; panel < first_panel + own.end; ++panel) {
      const Range outputs = panels[panel].outputs;
      const Index vectors = count_vectors(panels[panel]), width = vectors * kLanes;
      float* transformed = weights.part(weights_are_local ? worker : panel);
      for (Index tap = 0; weights_are_local && tap < tiling.stack.taps; ++tap) {
        transform_weights(panel, tap, transformed);
      }
      Lookahead lookahead = fetches.plan(&bundle, outputs, next, panels[panel].inputs,
                                         panel - first_panel - own.first, own.size(), worker);
      lookahead.spread_over(scheme.size() * ceil_div(bundle.rows(), tile_rows(vectors)));
      for (Index point = 0; point < scheme.size(); ++point) {
        for (Index index = 0; index < bands; ++index) {
          const Band& band = band_lists.part(worker)[index];
          const Index step = band.taps.first * terms_per_tap;
          multiply_into({inputs.at_point(point, worker), rows + band.rows.first, band.rows.size(),
                         steps.data() + step, band.taps.size() * terms_per_tap,
                         transformed + point * weight_pitch + step * width, &lookahead, pairs},
                        vectors, sums.part(worker) + point * sum_pitch + band.rows.first * width,
                        false);
        }
      }
      for (Index row = 0; row < bundle.rows(); ++row) {
        scheme.to_output(sums.part(worker) + row * width, sum_pitch, operands.bias + outputs.first,
                         operands.output + outputs.first, patch_lists.part(worker)[row],
                         outputs.size());
      }
    }
  };
  workers.parallel_for(tasks, [&](Index task, Index worker) {
    const Range run = runs[task / shares / channels.groups];
    for (Index index = run.first; index < run.end; ++index) {
      const Bundle next = tiling.bundle(index + 1);
      run_bundle(task, tiling.bundle(index), index + 1 < run.end ? &next : nullptr, worker);
    }
  });
}

}  // namespace layerkit::conv
