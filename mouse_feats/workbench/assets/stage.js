// The picture: frames come from the kernel, and skeletons and names are drawn on them here. A frame
// counts as shown only once it is drawn, so the number on screen is always that of the picture.
import {clamp, html} from "../../review/assets/dom.js";

const AGENT = "#ff9f1c", TARGET = "#56b4e9", OTHER = "#d0d0d0";

// `ask(request)` is a promise of the kernel's answer. `onshow(frame)` follows each new picture.
export function stage(ask, onshow) {
  const canvas = html("canvas", {role: "img", "aria-label": "The animals"});
  const pen = canvas.getContext("2d", {alpha: false}), held = new Map(), sides = {};
  let reel = null, asked = new Set(), flying = 0, wanted = 0, shown = null, pair = [];
  let speed = 1, playing = null, backwards = false, across = 640;

  const seconds = frame => reel.times ? reel.times[clamp(frame, 0, reel.frames)] : frame / reel.fps;
  function frameAt(time) {  // the last that begins by then
    let low = 0, high = reel.frames;
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if (seconds(middle) <= time) low = middle; else high = middle - 1;
    }
    return low;
  }
  const stride = () => playing ? Math.ceil(speed * reel.fps / 61) : 1;  // a screen shows 60 a second
  const after = frame => Math.min(frame + stride(), (playing?.until ?? reel.frames) - 1);

  // One answer at a time would halve the rate, so a few requests are kept in flight. A message
  // costs Jupyter more than a frame does, so a batch is filled first, unless it is needed soon.
  function fetchAhead() {
    const batch = reel.film ? playing ? 8 : 4 : 24, needed = [wanted];
    if (backwards) needed.unshift(...[6, 5, 4, 3, 2, 1].map(k => wanted - k).filter(k => k >= 0));
    else if (playing || shown === wanted)
      while (needed.length < (playing ? 4 : 1) * batch) needed.push(after(needed.at(-1)));
    for (const [frame, {picture}] of held)
      if (frame !== shown && (frame < wanted - 8 || frame > needed.at(-1) + 8)) {
        picture?.close();
        held.delete(frame);
      }
    const missing = [...new Set(needed)].filter(frame => !held.has(frame) && !asked.has(frame));
    if (backwards && !missing.includes(wanted)) return;
    const due = () => missing.length >= batch || needed.indexOf(missing[0]) < batch;
    while (missing.length && due() && flying < (playing ? 3 : 1))
      fetchFrames(missing.splice(0, backwards ? 7 : batch));
  }
  async function fetchFrames(frames) {
    const [own, pending] = [reel, asked];
    flying++;
    frames.forEach(frame => pending.add(frame));
    const {failed, buffers: [points, ...jpegs]} =
      await ask({do: "frames", reel: own.key, frames, glimpsed: own.glimpse});
    const pictures = await Promise.all(jpegs.map(jpeg => createImageBitmap(new Blob([jpeg]))));
    flying--;
    frames.forEach(frame => pending.delete(frame));
    if (own !== reel) pictures.forEach(picture => picture.close());
    else if (failed || !points) return pause();
    else {
      const xy = new Float32Array(points.buffer.slice(
        points.byteOffset, points.byteOffset + points.byteLength));
      const size = xy.length / frames.length;
      frames.forEach((frame, k) =>
        held.set(frame, {xy: xy.subarray(k * size, (k + 1) * size), picture: pictures[k]}));
    }
    update();
  }

  function drawSkeleton({points, seen, color}, zoom) {
    Object.assign(pen, {strokeStyle: color, fillStyle: color, lineWidth: 1.5 * zoom});
    pen.beginPath();
    for (const [a, b] of reel.edges) if (points[a] && points[b]) {
      pen.moveTo(...points[a]);
      pen.lineTo(...points[b]);
    }
    pen.stroke();
    for (const point of seen) {
      pen.beginPath();
      pen.arc(...point, 2.5 * zoom, 0, 7);
      pen.fill();
    }
  }
  // A name goes to the side of its animal where it covers the fewest of the points in `taken`. It
  // stays on its last side while that is as good, or it would flit about.
  function drawName({name, seen, color, slot}, zoom, taken) {
    Object.assign(pen, {font: `bold ${12 * zoom}px sans-serif`, textAlign: "center", fillStyle: color,
      textBaseline: "middle", strokeStyle: "#000", lineWidth: 3 * zoom, lineJoin: "round"});
    const half = [pen.measureText(name).width / 2 + 6 * zoom, 12 * zoom];
    const [xs, ys] = [0, 1].map(k => seen.map(point => point[k]).sort((a, b) => a - b));
    const [x, y] = [xs, ys].map(own => own[own.length >> 1]);
    const places = [[x, ys[0] - half[1]], [x, ys.at(-1) + half[1]], [xs[0] - half[0], y], [xs.at(-1) + half[0], y]]
      .map(place => place.map((at, k) => clamp(at, half[k], reel.size[k] - half[k])));
    const costs = places.map(place => taken.filter(point =>
      point.every((at, k) => Math.abs(at - place[k]) < half[k] - zoom)).length);
    const least = Math.min(...costs);
    if (costs[sides[slot]] !== least) sides[slot] = costs.indexOf(least);
    const place = places[sides[slot]];
    pen.strokeText(name, ...place);
    pen.fillText(name, ...place);
    taken.push(...[-.8, 0, .8].map(part => [place[0] + part * half[0], place[1]]));
  }
  function drawAnimals(xy) {
    const parts = xy.length / 2 / reel.animals.length, zoom = canvas.width / across;
    const animals = reel.animals.map((animal, k) => {
      const points = Array.from({length: parts}, (_, part) => {
        const at = 2 * (k * parts + part);
        return Math.hypot(xy[at], xy[at + 1]) < 1e4 ? [xy[at], xy[at + 1]] : null;
      });
      const color = [AGENT, TARGET][pair.indexOf(animal.slot)] ?? OTHER;
      return {...animal, points, color, seen: points.filter(Boolean)};
    }).filter(({seen}) => seen.length);
    const taken = animals.flatMap(({seen}) => seen);
    animals.forEach(animal => drawName(animal, zoom, taken));
    animals.forEach(animal => drawSkeleton(animal, zoom));
  }
  function draw() {
    if (!held.has(shown)) return;
    const {xy, picture} = held.get(shown), {width, height} = canvas;
    if (picture) pen.drawImage(picture, 0, 0);
    else {
      pen.fillStyle = "#33363b";
      pen.fillRect(0, 0, width, height);
      pen.fillStyle = "#3f4349";  // a grid, to see movement against
      for (let k = 0; k < Math.max(width, height); k += 80) {
        pen.fillRect(k, 0, 1, height);
        pen.fillRect(0, k, width, 1);
      }
    }
    drawAnimals(xy);
  }
  function update() {
    if (shown !== wanted && held.has(wanted)) {
      shown = canvas.dataset.frame = wanted;
      draw();
      onshow(shown);
    }
    fetchAhead();
  }

  // Playing follows the clock. A frame that is late holds the clock back, and is not skipped.
  function tick(now, own) {
    if (playing !== own) return;
    own.time += speed * Math.min(now - (own.last ?? now), 250) / 1000;
    own.last = now;
    if (shown === wanted)
      while (after(wanted) > wanted && seconds(after(wanted)) <= own.time && held.has(after(wanted)))
        wanted = after(wanted);
    own.time = Math.min(own.time, seconds(after(wanted)) + .1 * speed);
    update();
    if (shown === wanted && wanted >= own.until - 1) pause();
    else globalThis.requestAnimationFrame(next => tick(next, own));
  }
  function play(until = reel.frames) {
    const own = playing = {until, time: seconds(wanted)};
    backwards = false;
    globalThis.requestAnimationFrame(now => tick(now, own));
  }
  function pause() {
    if (!playing) return;
    playing = null;
    if (shown !== null) onshow(shown);
  }
  function seek(frame) {
    backwards = frame === wanted - 1;
    wanted = clamp(frame, 0, reel.frames - 1);
    if (playing && wanted >= playing.until) playing.until = reel.frames;
    if (playing) Object.assign(playing, {time: seconds(wanted)});
    backwards &&= !playing;
    update();
  }
  new globalThis.ResizeObserver(() => { across = canvas.clientWidth || 640; draw(); }).observe(canvas);
  function load(given, frame) {
    if (given.key !== reel?.key || given.glimpse !== reel.glimpse) {
      const same = given.key === reel?.key;  // the whole reel, in place of a glimpse of frame 0
      held.forEach(({picture}) => picture?.close());
      held.clear();
      [reel, asked, shown, playing] = [given, new Set(), null, same ? playing : null];
      if (String(reel.size) !== `${canvas.width},${canvas.height}`) [canvas.width, canvas.height] = reel.size;
      canvas.toggleAttribute("data-glimpse", Boolean(reel.glimpse));
      delete canvas.dataset.frame;
    }
    reel.animals = given.animals;
    draw();
    seek(frame);
  }
  return {
    canvas, load, seek, play, pause, seconds, frameAt,
    frame: () => wanted, playing: () => Boolean(playing),
    pace(given) { speed = given; },
    cast(given) { pair = given; draw(); },
  };
}
