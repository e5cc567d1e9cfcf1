for (const section of document.querySelectorAll('section')) {
  const body = section.querySelector('tbody');
  const rows = [...body.rows];
  const headings = [...section.querySelectorAll('th')];

  headings.forEach((heading, column) => heading.addEventListener('click', () => {
    const numeric = heading.classList.contains('amount');
    const before = heading.getAttribute('aria-sort');
    const descending = before ? before === 'ascending' : numeric;
    headings.forEach(other => other.removeAttribute('aria-sort'));
    heading.setAttribute('aria-sort', descending ? 'descending' : 'ascending');
    const keyed = rows.map(row => [numeric ? row.cells[column].dataset.value : row.cells[column].textContent, row]);
    // What is not known goes last, in either direction.
    keyed.sort(([a], [b]) => (a === '') - (b === '') || (descending ? -1 : 1) * (numeric ? a - b : a.localeCompare(b)));
    body.append(...keyed.map(([, row]) => row));
  }));

  section.querySelector('input')?.addEventListener('input', event => {
    const words = event.target.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const text = [...row.cells].map(cell => cell.textContent).join(' ').toLowerCase();
      row.hidden = !words.every(word => text.includes(word));
    }
    section.querySelector('output').value = `${rows.filter(row => !row.hidden).length} of ${rows.length}`;
  });
}

document.querySelector('#failures input')?.addEventListener('input', event => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  const entries = [...document.querySelectorAll('#failures article')];
  for (const entry of entries) {
    entry.hidden = !words.every(word => entry.textContent.toLowerCase().includes(word));
  }
  const shown = entries.filter(entry => !entry.hidden);
  for (const heading of document.querySelectorAll('#failures h3')) {
    heading.hidden = !shown.some(entry => entry.dataset.section === heading.textContent);
  }
  document.querySelector('#failures output').value = `${shown.length} of ${entries.length}`;
});
