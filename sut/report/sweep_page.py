from sut.report.html import write_sweep_page as write_sweep_page
