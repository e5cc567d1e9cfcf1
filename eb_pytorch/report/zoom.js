// Stretches a timeline along its time axis. Text and legends are squeezed back, so that they keep their shape.
for (const slider of document.querySelectorAll('input.zoom')) {
  const figure = slider.parentElement.nextElementSibling;
  const svg = figure.querySelector('svg');
  const picture = svg.querySelector('g');
  const {width, height} = svg.viewBox.baseVal;
  const middle = box => box.x + box.width / 2;
  const shapes = [...picture.querySelectorAll('[id^=legend], [id^=text]:not([id^=legend] *), [id*="-label-"]')]
    .map(element => [element, middle(element.getBBox())]);
  const unlabelled = [...picture.querySelectorAll('[id*="-bar-"]')]
    .filter(bar => !document.getElementById(bar.id.replace('-bar-', '-label-')))
    .map(bar => [bar.getBBox(), bar.querySelector('title').textContent.replace(/: [^:]*$/, '')]);
  const labels = svg.appendChild(document.createElementNS(svg.namespaceURI, 'g'));
  labels.classList.add('labels');

  slider.addEventListener('input', () => {
    const zoom = 2 ** slider.value;
    const centre = (figure.scrollLeft + figure.clientWidth / 2) / figure.scrollWidth;
    svg.setAttribute('viewBox', `0 0 ${width * zoom} ${height}`);
    svg.style.setProperty('--zoom', zoom);
    picture.setAttribute('transform', `scale(${zoom} 1)`);
    for (const [element, x] of shapes) {
      element.setAttribute('transform', `translate(${x}) scale(${1 / zoom} 1) translate(${-x})`);
    }
    labels.replaceChildren(...unlabelled
      .filter(([box, name]) => box.height > 5 && box.width * zoom > 4.5 * (name.length + 1))
      .map(([box, name]) => {
        const label = document.createElementNS(svg.namespaceURI, 'text');
        label.setAttribute('x', middle(box) * zoom);
        label.setAttribute('y', box.y + box.height / 2);
        label.setAttribute('font-size', Math.min(7.5, box.height));
        label.textContent = name;
        return label;
      }));
    figure.scrollLeft = centre * figure.scrollWidth - figure.clientWidth / 2;
  });
}
